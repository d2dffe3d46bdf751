"""Item neighbours: ItemKNN, and the neighbourhoods in which EASE and SLIM solve a large catalogue."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import Dataset
from veilrec.models.base import Model
from veilrec.models.blend.model import decayed_likes
from veilrec.models.references.base import Fit, item_counts
from veilrec.privacy.users import Users

MOST_NEIGHBOURS = 500
NEIGHBOURHOOD = 800
_SOLVED_AT_ONCE, _COMPARED_AT_ONCE = 100, 512
# Popularity orders the items that no neighbour names, and is too small to reorder the others.
_FILLER = 1e-12


@dataclass(frozen=True, eq=False)
class ItemKnn(Model):
    """An item of the history counts `decay` times as much as the one after it."""

    kind: ClassVar[str] = "reference"

    weights: csr_array
    decay: float

    def scores(self, users: Users) -> np.ndarray:
        likes, decays = users.histories, np.array([self.decay], float)
        inputs = decayed_likes(likes.indptr.astype(np.int64), users.moments, decays)[:, 0]
        scores = (csr_array((inputs, likes.indices, likes.indptr), likes.shape) @ self.weights).toarray()
        scores += (_FILLER * self.popularity / max(1, self.popularity.max())).astype(np.float32)
        return scores


def item_knn(data: Dataset, seed: int) -> Fit:
    """ItemKNN (Deshpande and Karypis 2004), with the damping of RP3beta (Paudel et al. 2017)."""
    counts, nearest = item_counts(data), lru_cache(1)(lambda *own: nearest_items(data.matrix, *own))

    def fit(
        neighbours: float, item_damping: float, user_damping: float, by_target: float = 0, decay: float = 1
    ) -> ItemKnn:
        """With `by_target`, the item that is scored chooses its neighbours, not the one in the history."""
        weights = nearest(1 - item_damping if by_target else item_damping, user_damping).copy()
        weights.data[_ranks(weights) >= neighbours] = 0
        weights.eliminate_zeros()
        return ItemKnn(counts, weights.T.tocsr() if by_target else weights, decay)

    return fit


def nearest_items(matrix: csr_array, item_damping: float = 0.5, user_damping: float = 0) -> csr_array:
    """A row of neighbours for each item, the nearest first. With the defaults, the similarity is the cosine.

    A user counts for their length to the power of `-user_damping`. The count of those who have both items is
    divided by the item's to the power of `1 - item_damping`, and the neighbour's to that of `item_damping`.
    """
    votes, columns = np.diff(matrix.indptr).clip(min=1) ** -float(user_damping), matrix.T.tocsr()
    counts = (columns @ votes).clip(min=1e-9)
    left = csr_array(columns * counts[:, None] ** (item_damping - 1), dtype=np.float32)
    right = csr_array(matrix * votes[:, None] * counts**-item_damping, dtype=np.float32)
    values, places = [], []
    for first in range(0, len(counts), _COMPARED_AT_ONCE):
        rows = left[first : first + _COMPARED_AT_ONCE] @ right
        for item, (start, stop) in enumerate(pairwise(rows.indptr), first):
            others, near = rows.indices[start:stop], rows.data[start:stop]
            best = best_of(near * (others != item), MOST_NEIGHBOURS)
            values.append(near[best])
            places.append(others[best])
    starts = np.cumsum([0, *map(len, places)], dtype=np.int32)
    return csr_array((np.concatenate(values), np.concatenate(places), starts), (len(counts), len(counts)))


def best_of(values: np.ndarray, count: int) -> np.ndarray:
    """The places of at most `count` positive values, the largest first."""
    best = np.argpartition(-values, count)[:count] if len(values) > count else np.arange(len(values))
    best = best[values[best] > 0]
    return best[np.argsort(-values[best])]


def neighbourhoods(matrix: csr_array) -> Iterator[tuple[np.ndarray, int]]:
    """Sets of related items, each with the number of its first items that it is for. Each item has one."""
    nearest, order = nearest_items(matrix), dict[int, None]()
    for item in np.argsort(-matrix.sum(0), kind="stable").tolist():
        if item not in order:
            own = nearest.indices[nearest.indptr[item] : nearest.indptr[item + 1]]
            order |= dict.fromkeys([item, *own[:_SOLVED_AT_ONCE].tolist()])
    nearest.data = 1 / (1 + _ranks(nearest))
    for targets in np.array_split(np.array(list(order)), -(-len(order) // _SOLVED_AT_ONCE)):
        wanted = nearest[targets].sum(0)
        wanted[targets] = 0
        yield np.concatenate([targets, best_of(wanted, NEIGHBOURHOOD - len(targets))]), len(targets)


def _ranks(rows: csr_array) -> np.ndarray:
    return np.arange(rows.nnz) - np.repeat(rows.indptr[:-1], np.diff(rows.indptr))
