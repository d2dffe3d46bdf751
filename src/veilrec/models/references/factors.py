"""Matrix factorization references, from `implicit`."""

from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array, csr_matrix
from threadpoolctl import threadpool_limits

from veilrec.data.dataset import Dataset
from veilrec.models.references.base import Fit, Reference, used_matrix

_FACTORS = 64


def als(data: Dataset, seed: int) -> Fit:
    """Implicit ALS (Hu, Koren and Volinsky 2008). The setting is the penalty."""
    from implicit.cpu.als import AlternatingLeastSquares

    matrix = used_matrix(data)

    def fit(penalty: float) -> Reference:
        # The library has threads of its own, which BLAS threads slow down.
        with threadpool_limits(1, "blas"):
            model = AlternatingLeastSquares(
                factors=_FACTORS, regularization=penalty, alpha=2.0, iterations=10, random_state=seed
            )
            model.fit(csr_matrix(matrix), show_progress=False)
        return _from_factors(data, matrix, model.user_factors, model.item_factors)

    return fit


def bpr(data: Dataset, seed: int) -> Fit:
    """BPR (Rendle et al. 2009). The setting is the number of epochs, and must rise from call to call."""
    from implicit.cpu.bpr import BayesianPersonalizedRanking

    matrix, done = used_matrix(data), 0
    # More threads would race, and a seed would not repeat.
    model = BayesianPersonalizedRanking(
        factors=_FACTORS - 1,
        learning_rate=0.03,
        regularization=0.02,
        num_threads=1,
        random_state=np.random.default_rng(seed),
    )

    def fit(epochs: float) -> Reference:
        nonlocal done
        model.iterations, done = int(epochs) - done, int(epochs)
        model.fit(csr_matrix(matrix), show_progress=False)
        items = model.item_factors.copy()
        # The library draws negatives by popularity, which takes its logarithm out of the biases.
        items[:, -1] += np.log(matrix.sum(0))
        return _from_factors(data, matrix, model.user_factors.copy(), items)

    return fit


def _from_factors(data: Dataset, matrix: csr_array, users: np.ndarray, items: np.ndarray) -> Reference:
    """Scores only the users it was trained on, who are found by their histories."""
    row_of = {history: row for row, history in enumerate(_keys(matrix))}
    return Reference.of_used(data, lambda rows: users[[row_of[key] for key in _keys(rows)]] @ items.T)


def _keys(rows: csr_array) -> list[bytes]:
    indices = rows.indices.astype(np.int32)
    return [indices[start:stop].tobytes() for start, stop in pairwise(rows.indptr)]
