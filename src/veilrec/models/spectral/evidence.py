"""What one released sum of pairs says of the users' Gram matrix."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import eigh

from veilrec.models.spectral.stretch import Stretch
from veilrec.privacy.private_sum import NoisySum


@dataclass(frozen=True)
class Evidence:
    """A released sum over its noise: `gain * T @ Gram @ T` off the diagonal, where `T` is the stretch.

    It covers the first items of the head.
    """

    pairs: np.ndarray
    stretch: Stretch
    gain: float

    @classmethod
    def of(cls, released: NoisySum, stretch: Stretch, active_share: float) -> Self:
        pairs, active = released.parts[0], active_share * max(1, released.users)
        # Even an exact sum is only a sample of users.
        noise = math.hypot(released.noise_std, 0.6 * math.sqrt(active) / len(pairs))
        return cls((pairs / noise).astype(np.float32), stretch, active / stretch.energy / noise)

    @property
    def threshold(self) -> float:
        """The weakest eigenvalue of the Gram matrix that stands out of this sum's noise."""
        return math.sqrt(len(self.pairs)) / self.gain

    def misfit(self, gram: np.ndarray) -> tuple[float, np.ndarray]:
        """A quarter of the squared error of `gram`, and twice its gradient on the items covered."""
        size = len(self.pairs)
        error = self.stretch.both_sides(gram[:size, :size], self.gain)
        error -= self.pairs
        np.fill_diagonal(error, 0)
        loss = np.einsum("ij,ij->i", error, error).sum(dtype=float) / 4
        return loss, self.stretch.both_sides(error, self.gain)

    def first_loadings(self, energy: np.ndarray, rank: int) -> np.ndarray:
        """A starting point for a fit, from the eigenvectors of this sum alone."""
        size, noise = len(self.pairs), self.threshold
        gram = self.pairs / self.gain + np.diag(energy[:size] / 4)
        values, vectors = eigh(gram, subset_by_index=(size - rank, size - 1))
        loadings = np.zeros((len(energy), rank), np.float32)
        sizes = np.sqrt(np.maximum(values - noise, noise / 20))
        loadings[:size] = self.stretch.undo(vectors * sizes)[:, ::-1]
        return loadings
