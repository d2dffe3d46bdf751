"""Which rows are likes, and the k-core filter."""

from dataclasses import replace

import numpy as np
import polars as pl

from veilrec.data.dataset import Dataset, kept_lengths
from veilrec.data.names import LABELS, simplify
from veilrec.data.options import DataOptions
from veilrec.data.table import Table
from veilrec.errors import DataError, SettingsError


def kept_rows(table: Table, options: DataOptions, *, strict: bool) -> np.ndarray | None:
    """A mask of the rows with one of each column's wanted values. If `strict`, a miss is taken for a typo."""
    masks: dict[int, pl.Series] = {}
    for rule in options.keep or ():
        name, equals, value = map(str.strip, rule.partition("="))
        if not equals:
            raise SettingsError(f"cannot read --keep {rule!r}; write COLUMN=VALUE, such as event=purchase")
        numbered = not table.header and name.isdigit() and int(name) <= len(table.columns)
        if not (strict or numbered or table.named(name) is not None):
            continue
        column = table.chosen(name)
        matches = table.text(column).str.to_lowercase() == value.lower()
        if strict and not matches.any():
            found = ", ".join(repr(own[:30]) for own in table.text(column).unique(maintain_order=True)[:8])
            raise DataError(
                f"no row of {table.source} has {value!r} in {table.label(column)}; it has {found}"
            )
        if matches.any() or not numbered:
            masks[column] = matches | masks.get(column, False)
    return np.all([mask.to_numpy() for mask in masks.values()], axis=0) if masks else None


def by_sign(dataset: Dataset, options: DataOptions, usual_zeros: str | None) -> Dataset:
    """Ratings below 0 and a label's zeros are not likes, unless --min-rating draws the line instead.

    `usual_zeros` is what a 0 means in a layout that we know.
    """
    if dataset.ratings is None or options.min_rating is not None:
        return dataset
    ratings, meaning = dataset.ratings, options.zeros or usual_zeros
    zeros = int((ratings == 0).sum())
    if not meaning and zeros and set(np.unique(ratings[ratings > 0])) != {1}:
        raise DataError(
            f"{dataset.description.source} has a rating of 0 in {zeros:,} rows; give --zeros "
            "liked if 0 means that no rating was given, or --zeros seen if it means that it was not liked"
        )
    if meaning == "liked":
        return dataset.unlike(ratings < 0, "rated below 0")
    return dataset.unlike(ratings <= 0, "rated 0 or below")


def rated_at_least(dataset: Dataset, options: DataOptions) -> Dataset:
    """Lower and missing ratings are not likes. Data with no ratings at all is left as it is."""
    if options.min_rating is None or dataset.ratings is None:
        return dataset
    ratings, threshold = dataset.ratings, options.min_rating
    # A run's line between stars says nothing of a label, or of a matrix of ones.
    column = simplify(dataset.description.columns.get("rating", "label"))
    if options.inherits("min_rating") and column in LABELS and np.isin(ratings, (0, 1)).all():
        threshold = 1
    unrated, low = np.isnan(ratings), ratings < np.float32(threshold)
    if options.zeros:
        low[ratings == 0] = options.zeros == "seen"
    return dataset.unlike(unrated, "no rating").unlike(low[~unrated], f"rated below {threshold:g}")


def k_core(dataset: Dataset, k: int) -> Dataset:
    """The largest part in which every user and every item has at least k interactions."""
    matrix = dataset.matrix
    keep = np.ones(matrix.nnz, bool)
    while True:
        users = kept_lengths(matrix, keep) >= k
        items = np.bincount(matrix.indices[keep], minlength=matrix.shape[1]) >= k
        remaining = keep & np.repeat(users, np.diff(matrix.indptr)) & items[matrix.indices]
        if np.array_equal(remaining, keep):
            description = dataset.description.dropping(f"outside the {k}-core", int((~keep).sum()))
            return replace(dataset, description=description).keep_users(users).keep_items(items)
        keep = remaining
