"""One fit of loadings to every round of pairs: the least squared error, each over its noise, plus a ridge.

The model of the users' Gram matrix is a form of the loadings off the diagonal and `energy` on it, which the
counts give. Loadings minimise the squared error of all rounds, each over its noise, plus a ridge that removes
directions too weak to tell from noise.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import scipy

from veilrec.models.spectral.evidence import Evidence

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
        values, vectors = scipy.linalg.eigh(self.gram, subset_by_index=(size - rank, size - 1))
        return np.ascontiguousarray((vectors * np.sqrt(np.maximum(values, 0)))[:, ::-1])


ITERATIONS = 15


def fit(
    form: type[Form],
    rounds: Sequence[Evidence],
    energy: np.ndarray,
    start: np.ndarray,
    shrinkage: float,
    precision: np.ndarray | None = None,
) -> np.ndarray:
    """Loadings with orthogonal columns, strongest first. `precision` shapes the ridge across items.

    Alone, the first round would lose `shrinkage` times its threshold from each eigenvalue.
    """
    ridge = shrinkage * rounds[0].threshold * rounds[0].gain ** 2
    curvature = np.full(start.shape, ridge, np.float32)
    for evidence in rounds:
        stretched = evidence.stretch(start[evidence.rows])
        curvature[evidence.rows] += evidence.gain**2 * np.sum(stretched**2, axis=0)
    step = curvature**-0.5

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loadings = flat.reshape(start.shape).astype(np.float32) * step
        loss, gradient = misfit(form(loadings), rounds, energy)
        shrinking = ridge * (loadings if precision is None else precision @ loadings)
        loss += np.sum(shrinking * loadings, dtype=float) / 2
        return loss, ((gradient + shrinking) * step).ravel().astype(float)

    options = {"maxiter": ITERATIONS, "maxcor": 6}
    best = scipy.optimize.minimize(
        objective, (start / step).ravel(), jac=True, method="L-BFGS-B", options=options
    ).x
    vectors, singular, _ = np.linalg.svd(best.reshape(start.shape).astype(np.float32) * step, False)
    return vectors * singular


def misfit(form: Form, rounds: Sequence[Evidence], energy: np.ndarray) -> tuple[float, np.ndarray]:
    """A quarter of all rounds' squared error, and its gradient in the loadings."""
    np.fill_diagonal(form.gram, energy)
    total, pull = 0.0, np.zeros_like(form.gram)
    for evidence in rounds:
        loss, part = evidence.misfit(form.gram)
        total += loss
        pull[evidence.block] += part
    np.fill_diagonal(pull, 0)
    return total, form.gradient(pull)
