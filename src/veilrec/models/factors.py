"""Matrix factorization whose user vectors are computed on the device, from the history."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from scipy.sparse import csr_array

from veilrec.models.base import HeadModel
from veilrec.privacy.fields import (
    reals,
)


@dataclass(frozen=True, eq=False)
class FactorModel(HeadModel):
    """A score is `user vector . item factors + item bias`. Each array has one row for each item of `head`.

    A user's vector is the sum of the `encoder` rows of their head items, over the root of their number.
    With no such item it is zero, and the bias ranks alone.
    """

    kind: ClassVar[str] = "mf"

    encoder: Annotated[np.ndarray, reals("head", "rank")]
    factors: Annotated[np.ndarray, reals("head", "rank")]
    bias: Annotated[np.ndarray, reals("head")]

    @property
    def rank(self) -> int:
        return self.factors.shape[1]

    def user_vectors(self, histories: csr_array) -> np.ndarray:
        return unit_rows(histories[:, self.head]) @ self.encoder

    def head_scores(self, histories: csr_array) -> np.ndarray:
        scores = self.user_vectors(histories) @ self.factors.T
        scores += self.bias
        return scores


def unit_rows(histories: csr_array) -> csr_array:
    """Each history at a norm of 1. An empty one stays empty."""
    lengths = np.diff(histories.indptr)
    values = np.repeat(np.maximum(lengths, 1).astype(np.float32) ** -0.5, lengths)
    return csr_array((values, histories.indices, histories.indptr), histories.shape)
