"""Linear references: a history times a matrix of item weights, or matrix factorization from `implicit`."""

from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np
from scipy.linalg import cho_factor, cho_solve, inv
from scipy.sparse import csr_array, csr_matrix
from threadpoolctl import threadpool_limits

from veilrec.data.dataset import Dataset
from veilrec.jit import kernel
from veilrec.models.references.base import Fit, Reference, used_matrix
from veilrec.models.references.methods import MOST_PAIRED_ITEMS
from veilrec.models.references.neighbours import best_of, neighbourhoods

_SLIM_NEIGHBOURS, _SLIM_L1_RATIO, _SLIM_SWEEPS, _SLIM_TOLERANCE = 400, 0.02, 30, 1e-4
# In a neighbourhood, an item keeps this many of its largest weights.
_KEPT_WEIGHTS = 200

Solver = Callable[[np.ndarray, int, float], np.ndarray]
"""From a Gram matrix, a count and a penalty: the weights on each of that many first items, as rows."""


def ease(data: Dataset, seed: int) -> Fit:
    """EASE (Steck 2019): ridge regression of each item on the others."""
    matrix = used_matrix(data)
    if not matrix.shape[0] < matrix.shape[1] <= MOST_PAIRED_ITEMS:
        return _regressions(data, _ridge)
    gram = _gram(matrix)

    def fit(penalty: float) -> Reference:
        """The same weights by Woodbury's identity, which inverts only a matrix of users."""
        square = gram + np.diag(np.full(len(gram), penalty, gram.dtype))
        solved = np.ascontiguousarray(inv(square, overwrite_a=True, check_finite=False) @ matrix)
        diagonal = 1 - matrix.multiply(solved).sum(0)
        return Reference.of_used(data, lambda rows: rows - (rows - rows @ matrix.T @ solved) / diagonal)

    return fit


def slim(data: Dataset, seed: int) -> Fit:
    """SLIM (Ning and Karypis 2011): each item is a non-negative elastic net of its nearest items."""
    return _regressions(data, _elastic_net)


def _regressions(data: Dataset, solve: Solver) -> Fit:
    """A large catalogue is solved in overlapping parts (Steck 2019, on Markov random fields)."""
    matrix = used_matrix(data)
    columns, items = matrix.T.tocsr(), matrix.shape[1]
    if items <= MOST_PAIRED_ITEMS:
        gram = _gram(columns)

        def fit(penalty: float) -> Reference:
            weights = np.ascontiguousarray(solve(gram, items, penalty).T)
            return Reference.of_used(data, lambda rows: rows @ weights)

        return fit
    parts = list(neighbourhoods(matrix))

    def fit_parts(penalty: float) -> Reference:
        weights = _joined(((near, solve(_gram(columns[near]), own, penalty)) for near, own in parts), items)
        return Reference.of_used(data, lambda rows: (rows @ weights).toarray())

    return fit_parts


def _joined(solved: Iterable[tuple[np.ndarray, np.ndarray]], items: int) -> csr_array:
    entries = []
    for near, rows in solved:
        kept = np.argsort(-np.abs(rows), axis=1)[:, :_KEPT_WEIGHTS]
        entries.append(
            (np.take_along_axis(rows, kept, 1), near[kept], near[: len(rows)].repeat(kept.shape[1]))
        )
    values, sources, targets = (np.concatenate(own, axis=None) for own in zip(*entries, strict=True))
    weights = csr_array((values, (sources, targets)), (items, items))
    weights.eliminate_zeros()
    return weights


def _gram(columns: csr_array) -> np.ndarray:
    return (columns @ columns.T).toarray(order="C")


def _ridge(gram: np.ndarray, count: int, penalty: float) -> np.ndarray:
    square = gram.copy().T
    square[np.diag_indices_from(square)] += penalty
    if count == len(gram):
        rows = inv(square, overwrite_a=True, check_finite=False)
    else:
        factor = cho_factor(square, overwrite_a=True, check_finite=False)
        rows = cho_solve(factor, np.eye(len(gram), count, dtype=gram.dtype), check_finite=False).T
    rows /= -rows.diagonal()[:, None]
    np.fill_diagonal(rows, 0)
    return rows


def _elastic_net(gram: np.ndarray, count: int, penalty: float) -> np.ndarray:
    rows, norms = np.zeros((count, len(gram)), np.float32), np.sqrt(gram.diagonal())
    lasso, ridge = penalty * _SLIM_L1_RATIO, penalty * (1 - _SLIM_L1_RATIO)
    for item, shared in enumerate(gram[:count]):
        # With no negative weight or Gram entry, an item that shares less than the L1 penalty stays at 0.
        cosines = shared * (shared > lasso) / norms
        cosines[item] = 0
        near = best_of(cosines, _SLIM_NEIGHBOURS)
        _descend(gram, near, shared[near] - lasso, ridge, rows[item])
    return rows


@kernel
def _descend(
    gram: np.ndarray, near: np.ndarray, unexplained: np.ndarray, ridge: float, weights: np.ndarray
) -> None:
    """Coordinate descent on the `weights` of the `near` items."""
    for _ in range(_SLIM_SWEEPS):
        largest = 0.0
        for at, other in enumerate(near):
            norm = gram[other, other]
            best = max(0.0, unexplained[at] + norm * weights[other]) / (norm + ridge)
            change, weights[other] = best - weights[other], best
            if change:
                largest = max(largest, abs(change))
                for place in range(len(near)):
                    unexplained[place] -= change * gram[other, near[place]]
        if largest < _SLIM_TOLERANCE:
            return


_FACTORS = 64


def als(data: Dataset, seed: int) -> Fit:
    """Implicit ALS (Hu, Koren and Volinsky 2008)."""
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
    """BPR (Rendle et al. 2009). The epochs must rise from call to call."""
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
