"""The same list for everyone, less what they already have."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from veilrec.models.base import Model


@dataclass(frozen=True, eq=False)
class Popularity(Model):
    kind: ClassVar[str] = "popularity"

    @classmethod
    def of(cls, counts: np.ndarray) -> Self:
        return cls(popularity=np.asarray(counts, np.float32), head=np.zeros(0, np.int64))

    def head_scores(self, histories: csr_array) -> np.ndarray:
        return np.zeros((histories.shape[0], 0), np.float32)
