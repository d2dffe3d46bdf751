"""Linear references: a history times a matrix of item weights, or matrix factorization from `implicit`."""

import warnings
from itertools import pairwise

import numpy as np
from scipy.linalg import inv
from scipy.sparse import csr_array, csr_matrix
from threadpoolctl import threadpool_limits

from veilrec.data.dataset import Dataset
from veilrec.models.references.base import Fit, Reference, used_matrix

_SLIM_NEIGHBOURS = 400
_SLIM_L1_RATIO = 0.02


def item_knn(data: Dataset, seed: int) -> Fit:
    """Cosine ItemKNN (Deshpande and Karypis 2004). The setting is the number of neighbours."""
    from implicit.nearest_neighbours import CosineRecommender
    from implicit.utils import ParameterWarning

    matrix = csr_matrix(used_matrix(data))

    def fit(neighbours: float) -> Reference:
        # An item is its own nearest neighbour.
        model = CosineRecommender(K=int(neighbours) + 1)
        with warnings.catch_warnings(action="ignore", category=ParameterWarning):
            model.fit(matrix, show_progress=False)
        weights = csr_array(model.similarity.T)
        return Reference.of_used(data, lambda rows: (rows @ weights).toarray())

    return fit


def ease(data: Dataset, seed: int) -> Fit:
    """EASE (Steck 2019): ridge regression of each item on all the others. The setting is the penalty."""
    gram = _gram(used_matrix(data))

    def fit(penalty: float) -> Reference:
        weights = gram.copy(order="F")
        weights[np.diag_indices_from(weights)] += penalty
        weights = np.ascontiguousarray(inv(weights, overwrite_a=True, check_finite=False).T)
        weights /= -weights.diagonal()
        np.fill_diagonal(weights, 0)
        return Reference.of_used(data, lambda rows: rows @ weights)

    return fit


def slim(data: Dataset, seed: int) -> Fit:
    """SLIM with feature selection (Ning and Karypis 2011). The setting is the penalty.

    Each item is a non-negative elastic net of its nearest items by cosine.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import enet_path

    matrix = used_matrix(data)
    gram, columns = _gram(matrix), matrix.T.tocsr()
    (users, items), norms = matrix.shape, np.sqrt(gram.diagonal())
    count = min(_SLIM_NEIGHBOURS, items)
    # Given the Gram matrix, the solver reads only the shape of the data.
    unread = np.broadcast_to(np.float32(0), (users, count))

    def regress(item: int, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        products = gram[item].copy()
        # With no negative weight or Gram entry, this holds the item's weight on itself at 0.
        products[item] = 0
        near = np.sort(np.argpartition(-products / norms, count - 1)[:count])
        _, path, _ = enet_path(
            unread,
            columns[item : item + 1].toarray()[0],
            l1_ratio=_SLIM_L1_RATIO,
            alphas=[penalty / users],
            precompute=gram[np.ix_(near, near)],
            Xy=products[near],
            positive=True,
            check_input=False,
            max_iter=30,
        )
        return near, path[:, 0]

    def fit(penalty: float) -> Reference:
        weights = np.zeros_like(gram)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            for item in range(items):
                near, found = regress(item, penalty)
                weights[near, item] = found
        return Reference.of_used(data, lambda rows: rows @ weights)

    return fit


def _gram(matrix: csr_array) -> np.ndarray:
    return (matrix.T @ matrix).toarray(order="C")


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
