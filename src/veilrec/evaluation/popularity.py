"""How much more popular a user's list is than their own history."""

import numpy as np
from scipy.sparse import csr_array

STATISTICS = ("mean", "median", "variance", "skew", "kurtosis")


def floored(popularity: np.ndarray, items: int) -> np.ndarray:
    """Released counts for a catalogue that may have grown, made positive for ratios and logarithms."""
    padded = np.pad(popularity.astype(float), (0, items - len(popularity)))
    return np.maximum(padded, max(float(popularity.max()), 1e-9) / 1000)


def surprisal(popularity: np.ndarray) -> np.ndarray:
    """Each item's novelty in bits: -log2 of its share of all interactions."""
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
