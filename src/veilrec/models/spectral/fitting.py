"""One fit to every round of pairs.

The model of the users' Gram matrix is a form of the loadings off the diagonal and `energy` on it, which the
counts give. Loadings minimise the squared error of all rounds, each over its noise, plus a ridge that removes
directions too weak to tell from noise.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from veilrec.models.spectral.evidence import Evidence
from veilrec.models.spectral.forms import Form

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
        curvature[: len(evidence.pairs)] += evidence.gain**2 * np.sum(evidence.stretch(start) ** 2, axis=0)
    step = curvature**-0.5

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loadings = flat.reshape(start.shape).astype(np.float32) * step
        loss, gradient = misfit(form(loadings), rounds, energy)
        shrinking = ridge * (loadings if precision is None else precision @ loadings)
        loss += np.sum(shrinking * loadings, dtype=float) / 2
        return loss, ((gradient + shrinking) * step).ravel().astype(float)

    options = {"maxiter": ITERATIONS, "maxcor": 6}
    best = minimize(objective, (start / step).ravel(), jac=True, method="L-BFGS-B", options=options).x
    vectors, singular, _ = np.linalg.svd(best.reshape(start.shape).astype(np.float32) * step, False)
    return vectors * singular


def misfit(form: Form, rounds: Sequence[Evidence], energy: np.ndarray) -> tuple[float, np.ndarray]:
    """A quarter of all rounds' squared error, and its gradient in the loadings."""
    np.fill_diagonal(form.gram, energy)
    total, pull = 0.0, np.zeros_like(form.gram)
    for evidence in rounds:
        loss, part = evidence.misfit(form.gram)
        total += loss
        pull[: len(part), : len(part)] += part
    np.fill_diagonal(pull, 0)
    return total, form.gradient(pull)
