"""Two ways to make a Gram matrix of loadings, which have one row for each item."""

from typing import Protocol

import numpy as np
from scipy.linalg import eigh

# Under noise, anything from 2 to 4 ranks as well.
CURVATURE = 2.5


class Form(Protocol):
    gram: np.ndarray

    def __init__(self, loadings: np.ndarray) -> None: ...

    def gradient(self, pull: np.ndarray) -> np.ndarray:
        """In the loadings, where the symmetric `pull` is twice a gradient in `gram`."""


class Flat:
    """`L @ L.T`, whose columns are directions that a stretch can aim at."""

    def __init__(self, loadings: np.ndarray) -> None:
        self._loadings, self.gram = loadings, loadings @ loadings.T

    def gradient(self, pull: np.ndarray) -> np.ndarray:
        return pull @ self._loadings


class Curved:
    """`|L_i| |L_j| exp(CURVATURE * (cos(L_i, L_j) - 1))`.

    Real pairs are never negative, and rise steeply between close items. This form has both built in, so a
    few noisy columns describe a Gram matrix of a much higher rank.
    """

    def __init__(self, loadings: np.ndarray) -> None:
        self._sizes = np.sqrt(np.sum(loadings**2, axis=1, keepdims=True) + 1e-8)
        self._units, logs, ones = loadings / self._sizes, np.log(self._sizes), np.ones_like(self._sizes)
        left = np.hstack([CURVATURE * self._units, logs - CURVATURE, ones])
        self.gram = np.exp(left @ np.hstack([self._units, ones, logs]).T)

    def gradient(self, pull: np.ndarray) -> np.ndarray:
        weighted = pull * self.gram
        turn = CURVATURE * (weighted @ self._units)
        growth = weighted.sum(1, keepdims=True) - np.sum(turn * self._units, axis=1, keepdims=True)
        return (turn + growth * self._units) / self._sizes

    def factors(self, rank: int) -> np.ndarray:
        """The flat loadings that come closest, strongest first."""
        size = len(self.gram)
        values, vectors = eigh(self.gram, subset_by_index=(size - rank, size - 1))
        return np.ascontiguousarray((vectors * np.sqrt(np.maximum(values, 0)))[:, ::-1])
