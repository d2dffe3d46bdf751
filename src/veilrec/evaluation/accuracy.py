"""Ranking accuracy over the whole catalogue, or among sampled items, one value a user."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.split import Split
from veilrec.evaluation.options import MetricOptions
from veilrec.models.base import Model, Popularity
from veilrec.models.references.base import item_counts
from veilrec.privacy.guarantee import OUTSIDE
from veilrec.privacy.users import Users

_BATCH_SCORES = 1 << 22


def hits(lists: np.ndarray, held_out: csr_array) -> np.ndarray:
    """Which places of each user's list hold one of their held-out items. An empty place is -1."""
    width = held_out.shape[1] + 1
    offsets = np.arange(len(lists), dtype=np.int64) * width
    wanted = np.repeat(offsets, np.diff(held_out.indptr)) + held_out.sorted_indices().indices + 1
    asked = offsets[:, None] + lists + 1
    return np.append(wanted, -1)[np.searchsorted(wanted, asked)] == asked


def accuracy(lists: np.ndarray, held_out: csr_array, cutoff: int = 10) -> dict[str, np.ndarray]:
    """NDCG, recall, precision, hit rate and MRR at `cutoff`; NaN for a user with nothing held out.

    NDCG is the sum of 1 / log2(1 + rank) over the hits, divided by that of a perfect list (Järvelin and
    Kekäläinen 2002). Recall is hits / held-out items, precision is hits / cutoff, and hit rate min(hits, 1).
    MRR is 1 / the rank of the first hit, or 0 with none.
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
        f"mrr@{cutoff}": count.clip(max=1) / (1 + found.argmax(1)),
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
    data = split.scored
    lists = model.top(Users.from_dataset(data))[0]
    return summarize(lists, split.test, len(data.catalogue))


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Any]
    by_user: dict[str, np.ndarray]


def scores_of(model: Model, split: Split, options: MetricOptions, named: np.ndarray | None = None) -> Scores:
    """Of a model of the `named` items. The split must have test rows."""
    part, items = split.on_items(named), len(split.train.catalogue)
    lists = model.top(Users.from_dataset(part.scored), options.cutoffs[-1])[0]
    metrics: dict[str, Any] = {}
    by_user: dict[str, np.ndarray] = {}
    for cutoff in options.cutoffs:
        metrics |= summarize(lists, part.test, items, cutoff)
        by_user |= accuracy(lists, part.test, cutoff)
    if options.negatives:
        sampled = _sampled(
            _sampled_ranks(model, split, options.negatives, named), split.test, options.cutoffs
        )
        metrics |= {name: float(np.nanmean(values)) for name, values in sampled.items()}
        metrics, by_user = metrics | {"sampled_negatives": options.negatives}, by_user | sampled
    return Scores(metrics, by_user)


def _sampled_ranks(model: Model, split: Split, negatives: int, named: np.ndarray | None) -> np.ndarray:
    """Each test item's rank among items that its user has not seen, drawn evenly. Ties fall at random.

    The draws depend on the split alone, so every model meets the same negatives.
    """
    whole, users = Users.from_dataset(split.train).seen, Users.from_dataset(split.on_items(named).scored)
    test, items = csr_array(split.test), len(split.train.catalogue)
    known = np.arange(items) if named is None else np.flatnonzero(named)
    rng, ranks, step = np.random.default_rng(0), np.empty(test.nnz), max(1, _BATCH_SCORES // items)
    tested, scores = np.flatnonzero(np.diff(test.indptr)), np.full(test.shape[1], -np.inf)
    for batch in np.split(tested, range(step, len(tested), step)):
        for user, own in zip(batch, model.scores(users[batch]), strict=True):
            rows = slice(*test.indptr[user : user + 2])
            wanted, scores[known] = test.indices[rows], own
            taken = np.union1d(whole.indices[slice(*whole.indptr[user : user + 2])], wanted[wanted < items])
            drawn = rng.choice(items - len(taken), min(negatives, items - len(taken)), replace=False)
            rivals = np.sort(scores[drawn + np.searchsorted(taken - np.arange(len(taken)), drawn, "right")])
            below, level = (np.searchsorted(rivals, scores[wanted], side) for side in ("left", "right"))
            beaten = below + np.floor(rng.random(len(wanted)) * (level - below + 1))
            ranks[rows] = np.where(scores[wanted] > -np.inf, 1 + len(rivals) - beaten, np.inf)
    return ranks


def _sampled(ranks: np.ndarray, test: csr_array, cutoffs: list[int]) -> dict[str, np.ndarray]:
    """Each user's mean over their test items. With one each, it is the protocol of He et al. (2017)."""
    lengths = np.diff(test.indptr)
    owners, counts = np.repeat(np.arange(len(lengths)), lengths), np.where(lengths, lengths, np.nan)
    gains = {"ndcg": 1 / np.log2(1 + ranks), "hit_rate": np.ones(len(ranks)), "mrr": 1 / ranks}
    return {
        f"sampled_{name}@{cutoff}": np.bincount(owners, gain * (ranks <= cutoff), len(counts)) / counts
        for cutoff in cutoffs
        for name, gain in gains.items()
    }


def beside_popularity(
    model: Model, split: Split, options: MetricOptions, named: np.ndarray | None = None
) -> dict[str, Scores]:
    """Empty if there are no test rows."""
    if not has_test_rows(split):
        return {}
    popular = Popularity.of(item_counts(split.train))
    return {
        "model": scores_of(model, split, options, named),
        "popularity": scores_of(popular, split, options),
    }


def metrics_of(scores: dict[str, Scores]) -> dict[str, Any]:
    """A result's `metrics`, from `beside_popularity`."""
    if not scores:
        return {}
    return {**scores["model"].metrics, "popularity": scores["popularity"].metrics, "guarantee": OUTSIDE}
