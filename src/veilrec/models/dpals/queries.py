"""What a step of private ALS asks of a user: their part in every item's least squares."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, cast

import numpy as np
from pydantic import Field

from veilrec.models.dpals.model import AlsModel
from veilrec.models.factors import unit_rows
from veilrec.models.registry import restore
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.fields import Allowed, ModelState, Number, require
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users

Part = Annotated[Number, Field(gt=0, lt=0.5)]


@dataclass(frozen=True, eq=False)
class AlsStep(Query):
    """With the history w at a norm of 1, and the user's vector u clipped to `reach` and divided by it:

    u u' for all items, w times u u' for each item, and w times u. The first two get the parts `overall` and
    `by_item` of the squared norm, so one round is the same mechanism as the paper's three releases.
    """

    name = "item least squares"
    wire_name = "dpals.step"

    model: ModelState
    reach: Annotated[Number, Field(ge=1e-6, le=1e6)]
    overall: Part
    by_item: Part

    def check_fields(self, allowed: Allowed) -> None:
        require(self.model["kind"] == AlsModel.kind)

    @cached_property
    def _model(self) -> AlsModel:
        return cast(AlsModel, restore(self.model))

    @property
    def shape(self) -> Shape:
        return step_shape(*self._model.factors.shape)

    @property
    def _scales(self) -> np.ndarray:
        return np.sqrt([self.overall, self.by_item, 1 - self.overall - self.by_item])

    def contribute(self, users: Users) -> Contribution:
        vectors = self._model.user_vectors(users.histories)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=self.reach)
        rows, columns, stretch = _triangle(self._model.rank)
        squares = vectors[:, rows] * vectors[:, columns] * stretch
        history, (overall, by_item, linear) = unit_rows(users.histories[:, self._model.head]), self._scales
        return [Term(overall * squares), Term(history, by_item * squares), Term(history, linear * vectors)]

    def sums(self, parts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The three sums of the docstring, with their matrices made whole and positive semidefinite."""
        overall, by_item, linear = (part / scale for part, scale in zip(parts, self._scales, strict=True))
        head, rank = self._model.factors.shape
        rows, columns, stretch = _triangle(rank)
        matrices = np.zeros((1 + head, rank, rank))
        matrices[:, rows, columns] = np.vstack([overall, by_item.reshape(head, -1)]) / stretch
        values, bases = np.linalg.eigh(matrices, "U")
        matrices = (bases * values.clip(min=0)[:, None]) @ bases.swapaxes(1, 2)
        return matrices[0], matrices[1:], linear.reshape(head, rank)


def step_shape(head: int, rank: int) -> Shape:
    triangle = rank * (rank + 1) // 2
    return Shape(terms=((triangle, 1), (head, triangle), (head, rank)))


def _triangle(rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The places of a symmetric matrix's upper half, and the factors with which that has the whole's norm."""
    rows, columns = np.triu_indices(rank)
    return rows, columns, np.where(rows == columns, 1, np.sqrt(2))
