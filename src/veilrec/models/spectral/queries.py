"""The two things that the spectral trainer asks of a user."""

from dataclasses import dataclass

import numpy as np

from veilrec.models.factors import unit_rows
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users


@dataclass(frozen=True, eq=False)
class ItemCounts(Query):
    """The history at a norm of 1, but with no item above `ceiling`.

    With `capped`, the ceiling is also the cap on a block, so that it binds dishonest clients too.
    """

    name = "item counts"

    items: int
    ceiling: float
    capped: bool

    @property
    def shape(self) -> Shape:
        return Shape.vector(self.items, self.ceiling if self.capped else None)

    def contribute(self, users: Users) -> Contribution:
        rows = unit_rows(users.histories)
        np.minimum(rows.data, self.ceiling, out=rows.data)
        return [Term(rows)]


@dataclass(frozen=True, eq=False)
class ItemPairs(Query):
    """The square of the history on `head`, stretched along known directions and then brought to a norm of 1.

    Column `j` of the orthonormal `directions` is stretched by a factor of `1 + boosts[j]`. Most of a history
    is peculiar to its user; stretching moves the norm to the part that users share.
    """

    name = "item pairs"

    head: np.ndarray
    directions: np.ndarray
    boosts: np.ndarray
    cap: float | None

    @property
    def shape(self) -> Shape:
        return Shape.square_of(len(self.head), self.cap)

    def contribute(self, users: Users) -> Contribution:
        rows = unit_rows(users.histories[:, self.head])
        if not self.boosts.any():
            return [Term(rows)]
        stretched = (rows @ self.directions * self.boosts) @ self.directions.T + rows
        norms = np.linalg.norm(stretched, axis=1, keepdims=True)
        return [Term(stretched / np.where(norms > 0, norms, 1))]
