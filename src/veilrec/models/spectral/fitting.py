"""One low-rank fit to every round of pairs.

The model of the users' Gram matrix is `loadings @ loadings.T` off the diagonal and `energy` on it, which the
counts give. Loadings minimise the squared error of all rounds, each over its noise, plus a ridge that removes
directions too weak to tell from noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize

from veilrec.models.spectral.stretch import Stretch, own_energy
from veilrec.privacy.private_sum import NoisySum

ITERATIONS = 20


@dataclass(frozen=True)
class Evidence:
    """A released sum over its noise: `gain * T @ Gram @ T` off the diagonal, where `T` is the stretch.

    It covers the first items of the head.
    """

    pairs: np.ndarray
    stretch: Stretch
    gain: float

    @classmethod
    def of(cls, released: NoisySum, stretch: Stretch, active_share: float) -> "Evidence":
        pairs, active = released.parts[0], active_share * max(1, released.users)
        # Even an exact sum is only a sample of users.
        noise = math.hypot(released.noise_std, 0.6 * math.sqrt(active) / len(pairs))
        return cls((pairs / noise).astype(np.float32), stretch, active / stretch.energy / noise)

    @property
    def threshold(self) -> float:
        """The weakest eigenvalue of the Gram matrix that stands out of this sum's noise."""
        return math.sqrt(len(self.pairs)) / self.gain

    def error(self, loadings: np.ndarray, energy: np.ndarray) -> np.ndarray:
        """What the model predicts, less what was released."""
        directions, boosted = self.stretch.directions, self.stretch.boosted
        stretched = self.stretch(loadings)
        own = own_energy(loadings, energy)[: len(self.pairs), None] * directions
        own += boosted @ (directions.T @ own) / 2
        error = self.gain * np.hstack([stretched, own, boosted]) @ np.hstack([stretched, boosted, own]).T
        error -= self.pairs
        np.fill_diagonal(error, 0)
        return error

    def gradient(self, loadings: np.ndarray, error: np.ndarray) -> np.ndarray:
        """Of a quarter of the squared `error`, for the rows that this sum covers."""
        directions, boosted = self.stretch.directions, self.stretch.boosted
        along = error @ boosted
        diagonal = np.sum((2 * along + directions @ (boosted.T @ along)) * directions, axis=1)
        pull = self.stretch(error @ self.stretch(loadings))
        return self.gain * (pull - diagonal[:, None] * loadings[: len(self.pairs)])


def first_loadings(evidence: Evidence, energy: np.ndarray, rank: int) -> np.ndarray:
    """A starting point from the eigenvectors of one round."""
    size = len(evidence.pairs)
    gram = evidence.pairs / evidence.gain + np.diag(energy[:size] / 4)
    values, vectors = eigh(gram, subset_by_index=(size - rank, size - 1))
    values, vectors, noise = values[::-1], vectors[:, ::-1], evidence.threshold
    loadings = np.zeros((len(energy), rank), np.float32)
    loadings[:size] = evidence.stretch.undo(vectors * np.sqrt(np.maximum(values - noise, noise / 20)))
    return loadings


def fit(rounds: Sequence[Evidence], energy: np.ndarray, start: np.ndarray, shrinkage: float) -> np.ndarray:
    """Loadings with orthogonal columns, strongest first.

    Alone, the first round would lose `shrinkage` times its threshold from each eigenvalue.
    """
    ridge = shrinkage * rounds[0].threshold * rounds[0].gain ** 2
    curvature = np.full(start.shape, ridge, np.float32)
    for evidence in rounds:
        curvature[: len(evidence.pairs)] += evidence.gain**2 * np.sum(evidence.stretch(start) ** 2, axis=0)
    step = curvature**-0.5

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loadings = flat.reshape(start.shape).astype(np.float32) * step
        gradient = ridge * loadings
        loss = np.sum(gradient * loadings, dtype=float) / 2
        for evidence in rounds:
            error = evidence.error(loadings, energy)
            loss += np.einsum("ij,ij->i", error, error).sum(dtype=float) / 4
            gradient[: len(error)] += evidence.gradient(loadings, error)
        return loss, (gradient * step).ravel().astype(float)

    options = {"maxiter": ITERATIONS, "maxcor": 6}
    best = minimize(objective, (start / step).ravel(), jac=True, method="L-BFGS-B", options=options).x
    vectors, singular, _ = np.linalg.svd(best.reshape(start.shape).astype(np.float32) * step, False)
    return vectors * singular
