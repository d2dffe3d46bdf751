"""What the references share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import Dataset
from veilrec.models.base import Model

Fit = Callable[[float], Model]
"""Gives the model at one value of a method's setting. Work that all values share is already done."""


@dataclass(frozen=True, eq=False)
class Reference(Model):
    kind: ClassVar[str] = "reference"

    score: Callable[[csr_array], np.ndarray]
    """Takes histories with `head` as columns."""

    @classmethod
    def of_used(cls, data: Dataset, score: Callable[[csr_array], np.ndarray]) -> Self:
        """A model of the columns of `used_matrix(data)`."""
        return cls(item_counts(data), np.flatnonzero(data.used_items()), score)

    @classmethod
    def of_all(cls, items: int, score: Callable[[csr_array], np.ndarray]) -> Self:
        """A model that scores the whole catalogue, and knows nothing of popularity."""
        return cls(np.zeros(items), np.arange(items), score)

    def head_scores(self, histories: csr_array) -> np.ndarray:
        return self.score(histories[:, self.head])


def item_counts(data: Dataset) -> np.ndarray:
    return np.bincount(data.matrix.indices, minlength=len(data.catalogue))


def used_matrix(data: Dataset) -> csr_array:
    """The interactions without the items that nobody has, from which no method can learn."""
    return data.matrix[:, np.flatnonzero(data.used_items())]
