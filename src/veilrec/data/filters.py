"""The rating threshold and the k-core filter."""

from dataclasses import replace

import numpy as np

from veilrec.data.dataset import Dataset, kept_lengths


def rated_at_least(dataset: Dataset, threshold: float | None) -> Dataset:
    """Drop lower and missing ratings. Data with no ratings at all is left as it is."""
    if threshold is None or dataset.ratings is None:
        return dataset
    unrated, low = np.isnan(dataset.ratings), dataset.ratings < np.float32(threshold)
    return _drop(_drop(dataset, unrated, "no rating"), low[~unrated], f"rated below {threshold:g}")


def k_core(dataset: Dataset, k: int) -> Dataset:
    """The largest part in which every user and every item has at least k interactions."""
    matrix = dataset.matrix
    keep = np.ones(matrix.nnz, bool)
    while True:
        users = kept_lengths(matrix, keep) >= k
        items = np.bincount(matrix.indices[keep], minlength=matrix.shape[1]) >= k
        remaining = keep & np.repeat(users, np.diff(matrix.indptr)) & items[matrix.indices]
        if np.array_equal(remaining, keep):
            return _drop(dataset, ~keep, f"outside the {k}-core").keep_users(users).keep_items(items)
        keep = remaining


def _drop(dataset: Dataset, unwanted: np.ndarray, why: str) -> Dataset:
    if not unwanted.any():
        return dataset
    description = dataset.description.dropping(why, int(unwanted.sum()))
    return replace(dataset.keep_interactions(~unwanted), description=description)
