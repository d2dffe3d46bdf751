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

ITERATIONS = 20
WH, AL, FLOOR = 0.7, 1.0, 1.0


@dataclass(frozen=True)
class Evidence:
    """A released sum, `gain * T @ Gram @ T` plus unit noise, off the diagonal.

    `T` is `I + directions @ diag(boosts) @ directions.T`. The sum covers the first items of the head.
    """

    pairs: np.ndarray
    directions: np.ndarray
    boosts: np.ndarray
    gain: float

    def stretch(self, loadings: np.ndarray) -> np.ndarray:
        rows = loadings[: len(self.pairs)]
        return rows + self.directions * self.boosts @ (self.directions.T @ rows)

    def error(self, loadings: np.ndarray, energy: np.ndarray) -> np.ndarray:
        """What the model predicts, less what was released."""
        stretched, boosted = self.stretch(loadings), self.directions * self.boosts
        own = _own_energy(loadings, energy)[: len(self.pairs), None] * self.directions
        own += boosted @ (self.directions.T @ own) / 2
        error = self.gain * np.hstack([stretched, own, boosted]) @ np.hstack([stretched, boosted, own]).T
        error -= self.pairs
        np.fill_diagonal(error, 0)
        return error

    def gradient(self, loadings: np.ndarray, error: np.ndarray) -> np.ndarray:
        """Of a quarter of the squared `error`, for the rows that this sum covers."""
        boosted = self.directions * self.boosts
        along = error @ boosted
        diagonal = np.sum((2 * along + self.directions @ (boosted.T @ along)) * self.directions, axis=1)
        pull = self.stretch(error @ self.stretch(loadings))
        return self.gain * (pull - diagonal[:, None] * loadings[: len(self.pairs)])


def stretching(loadings: np.ndarray, energy: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Directions and boosts for the next round, and the total energy that histories will then have.

    Half of the norm goes to the directions found so far, and most of that to the weak ones. Their product
    with the other half is what corrects them, and an even split makes it largest.
    """
    directions, singular, _ = np.linalg.svd(loadings, full_matrices=False)
    variances = singular**2 + np.maximum(_own_energy(loadings, energy), energy / 100) @ directions**2
    rest = max(energy.sum() - variances.sum(), energy.sum() / 10)
    scales = variances**-WH
    scales *= math.sqrt(AL * rest / (scales**2 @ variances))
    return directions, scales - 1, float(energy.sum() + (scales**2 - 1) @ variances)


def first_loadings(evidence: Evidence, energy: np.ndarray, rank: int) -> np.ndarray:
    """A starting point from the eigenvectors of an unstretched round."""
    size = len(evidence.pairs)
    gram = evidence.pairs / evidence.gain + np.diag(energy[:size] / 4)
    values, vectors = eigh(gram, subset_by_index=(size - rank, size - 1))
    noise = math.sqrt(size) / evidence.gain
    loadings = np.zeros((len(energy), rank), np.float32)
    loadings[:size] = vectors * np.sqrt(np.maximum(values - noise, noise / 20))
    return loadings


def fit(rounds: Sequence[Evidence], energy: np.ndarray, start: np.ndarray, ridge: float) -> np.ndarray:
    """Loadings with orthogonal columns, strongest first."""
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


def _own_energy(loadings: np.ndarray, energy: np.ndarray) -> np.ndarray:
    """The part of each diagonal entry that the loadings leave unexplained."""
    return energy - np.sum(loadings**2, axis=1)
