"""Item factors, against which each device solves for its own user's vector."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from veilrec.models.base import HeadModel
from veilrec.privacy.fields import Allowed, Number, Share, reals, require

# Within these, every history's equations can be solved, so no server can make a device fail on some alone.
LARGEST_FACTOR = 100.0
Weight = Annotated[Number, Field(ge=0.1, le=100)]
# A history of this length gets exactly `penalty`.
_USUAL_LENGTH = 100


@dataclass(frozen=True, eq=False)
class AlsModel(HeadModel):
    """A user's vector u minimises the sum of (1 - u . v)^2 over their items, `unobserved` times that of
    (u . v)^2 over the head, and a ridge `penalty` that grows as their history's length to `penalty_power`.
    """

    kind: ClassVar[str] = "als"

    factors: Annotated[np.ndarray, reals("head", "rank")]
    unobserved: Weight
    penalty: Weight
    penalty_power: Share

    def check_fields(self, allowed: Allowed) -> None:
        require(self.factors.size and np.abs(self.factors).max() <= LARGEST_FACTOR)

    @property
    def rank(self) -> int:
        return self.factors.shape[1]

    @cached_property
    def _background(self) -> np.ndarray:
        factors = self.factors.astype(float)
        return self.unobserved * factors.T @ factors

    def user_vectors(self, histories: csr_array) -> np.ndarray:
        rows, identity = histories[:, self.head], np.eye(self.rank)
        vectors = np.zeros((rows.shape[0], self.rank), np.float32)
        for user, (start, stop) in enumerate(pairwise(rows.indptr.tolist())):
            own = self.factors[rows.indices[start:stop]].astype(float)
            ridge = self.penalty * ((len(own) + 1) / _USUAL_LENGTH) ** self.penalty_power
            vectors[user] = np.linalg.solve(own.T @ own + self._background + ridge * identity, own.sum(0))
        return vectors

    def head_scores(self, histories: csr_array) -> np.ndarray:
        vectors = self.user_vectors(histories)
        scores = vectors @ self.factors.T
        # A user with no item of the head has no vector.
        scores[~vectors.any(1)] = self.popularity[self.head] / self.popularity.max(initial=1)
        return scores
