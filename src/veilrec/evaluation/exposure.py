"""Which items and item groups the lists show, and how popular they are. An empty place in a list is -1."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import binary_matrix
from veilrec.data.labels import labels_of

STATISTICS = ("mean", "median", "variance", "skew", "kurtosis")


def list_mean(lists: np.ndarray, item_values: np.ndarray) -> np.ndarray:
    """The mean over each list's items, and 0 for an empty list."""
    shown = lists >= 0
    return (item_values[lists] * shown).sum(1) / shown.sum(1).clip(min=1)


def as_matrix(lists: np.ndarray, items: int) -> csr_array:
    ordered = np.sort(lists, axis=1)
    return binary_matrix(ordered[ordered >= 0], (lists >= 0).sum(1), items)


def item_groups(column: Sequence[str], most: int) -> tuple[list[str], np.ndarray]:
    """The `most` largest groups of an item attribute, and an items x groups mask. Case does not count."""
    spelt: dict[str, str] = {}
    labels = [{spelt.setdefault(label.casefold(), label) for label in labels_of(text)} for text in column]
    sizes = Counter(label for own in labels for label in own)
    names = sorted(sizes, key=lambda name: (-sizes[name], name))[:most]
    mask = np.array([[name in own for name in names] for own in labels], bool)
    return names, mask.reshape(len(labels), len(names))


def first_position(lists: np.ndarray, members: np.ndarray) -> np.ndarray:
    """The rank of each list's first item among `members` (Ferraro et al. 2021), and 0 if it has none."""
    found = members[lists] & (lists >= 0)
    return (found.argmax(1) + 1) * found.any(1)


def diversity(lists: np.ndarray, genres: np.ndarray) -> np.ndarray:
    """1 - the mean cosine between the genres of two items on a list (Ziegler et al. 2005); 0 with no pair."""
    matrix = as_matrix(lists, len(genres))
    sizes = genres.sum(1)
    total = matrix @ (genres / np.sqrt(sizes.clip(min=1))[:, None])
    alike = np.square(total).sum(1) - matrix @ (sizes > 0)
    lengths = np.diff(matrix.indptr)
    return np.where(lengths > 1, 1 - alike / (lengths * (lengths - 1)).clip(min=1), 0)


def gini(counts: np.ndarray) -> float:
    """sum((2 i - n - 1) c_i) / (n sum(c)) over the n counts in rising order (Fleder and Hosanagar 2009).

    0 if every item is shown as often, and near 1 if one item takes every place.
    """
    items, total = len(counts), counts.sum()
    return float((2 * np.arange(items) - items + 1) @ np.sort(counts) / (items * total)) if total else np.nan


def floored(popularity: np.ndarray, items: int) -> np.ndarray:
    """Released counts for a catalogue that may have grown, made positive for ratios and logarithms."""
    padded = np.pad(popularity.astype(float), (0, items - len(popularity)))
    return np.maximum(padded, max(float(popularity.max()), 1e-9) / 1000)


def surprisal(popularity: np.ndarray) -> np.ndarray:
    """Each item's novelty in bits: -log2 of its share of all interactions (Vargas and Castells 2011)."""
    positive = np.maximum(popularity, popularity[popularity > 0].min())
    return -np.log2(positive / positive.sum())


def deltas(lists: csr_array, histories: csr_array, popularity: np.ndarray) -> dict[str, np.ndarray]:
    """100 (s(list) - s(history)) / s(history) for each statistic s of popularity (Lesota et al. 2021).

    NaN where the history's statistic is zero or undefined. Kurtosis is the excess over a normal's.
    """
    shown, own = _statistics(lists, popularity), _statistics(histories, popularity)
    with np.errstate(all="ignore"):
        change = np.where(np.abs(own) > 1e-9, 100 * (shown - own) / own, np.nan)
    return dict(zip(STATISTICS, change, strict=True))


def _statistics(matrix: csr_array, popularity: np.ndarray) -> np.ndarray:
    lengths = np.diff(matrix.indptr)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    ranked = np.argsort(popularity)
    keys = np.sort(owners * len(popularity) + np.argsort(ranked)[matrix.indices])
    ordered = popularity[ranked][keys % len(popularity)].astype(float)

    def mean(entries: np.ndarray) -> np.ndarray:
        return np.bincount(owners, entries, len(lengths)) / lengths

    padded, starts = np.append(ordered, np.nan), matrix.indptr[:-1]
    median = np.where(
        lengths, (padded[starts + (lengths - 1) // 2] + padded[starts + lengths // 2]) / 2, np.nan
    )
    with np.errstate(all="ignore"):
        centre = mean(ordered)
        offsets = ordered - centre[owners]
        squares = offsets * offsets
        variance = mean(squares)
        spread = np.where(variance > 1e-18 * centre**2, variance, np.nan)
        skew, kurtosis = mean(squares * offsets) / spread**1.5, mean(squares * squares) / spread**2 - 3
    return np.array([centre, median, variance, skew, kurtosis])
