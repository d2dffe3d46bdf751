"""Item-to-item references: a user's scores are their history times a matrix of weights."""

import warnings

import numpy as np
from scipy.linalg import inv
from scipy.sparse import csr_array, csr_matrix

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
