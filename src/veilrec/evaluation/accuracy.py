"""Ranking accuracy over the whole catalogue, one value a user."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.split import Split
from veilrec.models.base import Model, Popularity
from veilrec.models.references.base import item_counts
from veilrec.privacy.guarantee import OUTSIDE
from veilrec.privacy.users import Users


def hits(lists: np.ndarray, held_out: csr_array) -> np.ndarray:
    """Which places of each user's list hold one of their held-out items. An empty place is -1."""
    width = held_out.shape[1] + 1
    offsets = np.arange(len(lists), dtype=np.int64) * width
    wanted = np.repeat(offsets, np.diff(held_out.indptr)) + held_out.sorted_indices().indices + 1
    asked = offsets[:, None] + lists + 1
    return np.append(wanted, -1)[np.searchsorted(wanted, asked)] == asked


def accuracy(lists: np.ndarray, held_out: csr_array, cutoff: int = 10) -> dict[str, np.ndarray]:
    """NDCG, recall, precision and hit rate at `cutoff`; NaN for a user with nothing held out.

    NDCG is the sum of 1 / log2(1 + rank) over the hits, divided by that of a perfect list (Järvelin and
    Kekäläinen 2002). Recall is hits / held-out items, precision is hits / cutoff, and hit rate min(hits, 1).
    """
    found = hits(lists[:, :cutoff], held_out)
    wanted = np.diff(held_out.indptr)
    gains = 1 / np.log2(np.arange(cutoff) + 2)
    ideal = np.concatenate(([np.nan], gains.cumsum()))[wanted.clip(max=cutoff)]
    count = np.where(wanted > 0, found.sum(1), np.nan)
    return {
        f"ndcg@{cutoff}": found @ gains[: found.shape[1]] / ideal,
        f"recall@{cutoff}": count / wanted.clip(min=1),
        f"precision@{cutoff}": count / cutoff,
        f"hit_rate@{cutoff}": count.clip(max=1),
    }


def coverage(lists: np.ndarray, items: int) -> float:
    """The share of the catalogue that is on at least one list (Herlocker et al. 2004)."""
    return np.count_nonzero(np.bincount(lists[lists >= 0])) / items


def summarize(lists: np.ndarray, held_out: csr_array, items: int, cutoff: int = 10) -> dict[str, float]:
    """Means over the users who have held-out items, of whom there must be one, and coverage over all.

    Beside them stand the standard error of NDCG, and the numbers of users and rows that it rests on.
    """
    each, tested = accuracy(lists, held_out, cutoff), int(np.count_nonzero(np.diff(held_out.indptr)))
    return {name: float(np.nanmean(values)) for name, values in each.items()} | {
        f"coverage@{cutoff}": coverage(lists[:, :cutoff], items),
        f"ndcg@{cutoff}_error": float(np.nanstd(each[f"ndcg@{cutoff}"]) / np.sqrt(max(1, tested - 1))),
        "test_users": tested,
        "test_rows": int(held_out.nnz),
    }


def has_test_rows(split: Split) -> bool:
    return split.test is not None and split.test.nnz > 0


def accuracy_of(model: Model, split: Split) -> dict[str, float]:
    """Accuracy and coverage at 10. Empty if there are no test rows."""
    if not has_test_rows(split):
        return {}
    data = split.train
    lists = model.top(Users.from_dataset(data))[0]
    return summarize(lists, split.test, len(data.catalogue))


def evaluate(model: Model, split: Split, named: np.ndarray | None = None) -> dict[str, Any]:
    """A result's `metrics`: `accuracy_of` a model of the `named` items, beside exact popularity's."""
    if not has_test_rows(split):
        return {}
    own = accuracy_of(model, split.on_items(named))
    own["coverage@10"] *= 1 if named is None else float(named.mean())
    popularity = accuracy_of(Popularity.of(item_counts(split.train)), split)
    return {**own, "popularity": popularity, "guarantee": OUTSIDE}
