"""From a table of rows, or a sparse matrix, to a Dataset: which rows are kept, and which are likes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from veilrec.data import values
from veilrec.data.dataset import Catalogue, Dataset, Description, binary_matrix, canonical_order, kept_lengths
from veilrec.data.limits import check_size
from veilrec.data.names import LABELS, ZEROS, simplify
from veilrec.data.options import DataOptions
from veilrec.data.table import Roles, Table
from veilrec.errors import DataError, SettingsError

# The id given to the one person whose list has no user column.
SOLE_USER = "me"
NO_LIKE = r"(?i)^([-\u2212(]\d|0([.,]0*)?$|false$|no$|dislike|down$)"


def from_table(
    table: Table,
    roles: Roles,
    options: DataOptions,
    kept: np.ndarray | None,
    periods: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Dataset:
    """Repeats of a pair merge into one with their highest rating, latest time and net quantity.

    `periods` gives the period of each time. A pair then has an entry in the matrix for each of its periods.
    """
    columns = {role: table.label(column) for role, column in roles.items()}
    description = Description(table.source, len(table), columns=columns, notes=table.notes)
    measures = {}
    for role, read, needed in (
        ("rating", values.numbers, options.rating_column or options.min_rating is not None),
        ("label", values.numbers, False),
        ("quantity", values.numbers, False),
        ("time", values.times, options.time_column or options.date_format or options.split != "random"),
    ):
        try:
            if role in roles:
                measures[role] = read(table, roles[role], options)
        except DataError:
            # Without its column, every dislike and return would count as a like.
            if needed or (role != "time" and table.text(roles[role]).str.contains(NO_LIKE).any()):
                raise
            option = "--time-column" if role == "time" else "--rating-column"
            # Leaving out the whole column would let one user's cell change what every other user adds.
            part = values.readable_part(read, table, roles[role], options)
            if np.isnan(part).all():
                note = f"{columns.pop(role)} is unreadable and not needed"
            else:
                measures[role], note = part, f"{columns[role]} is unreadable in some rows, and unknown there"
            description = description.noting(f"{note} ({option} shows why)")

    users: tuple[str, ...] = (SOLE_USER,)
    rows = np.zeros(len(table), np.int64)
    if "user" in roles and len(table):
        users, rows = _numbered(table, roles["user"], "users")
    items, cols = _numbered(table, roles["item"], "items")
    usable = (rows >= 0) & (cols >= 0)
    description = description.dropping("no user or no item", int((~usable).sum()))
    if kept is not None:
        description = description.dropping("not kept by --keep", int((usable & ~kept).sum()))
        usable &= kept
    complete = np.flatnonzero(usable)
    if len(complete):
        description = replace(description, example=(users[rows[complete[0]]], items[cols[complete[0]]]))
    description = description.noting(*_twins(users, "users"), *_twins(items, "items"))

    pairs = rows[complete] * len(items) + cols[complete]
    spans = periods(measures["time"][complete]) if periods and "time" in measures else None
    order = np.argsort(pairs) if spans is None else np.lexsort((spans, pairs))
    pairs = pairs[order]
    steps = np.diff(pairs, prepend=-1)
    starts = np.flatnonzero(steps if spans is None else steps | np.diff(spans[order], prepend=0))
    merged = {
        role: (np.add if role == "quantity" else np.fmax).reduceat(own[complete[order]], starts)
        for role, own in measures.items()
    }
    rows, cols = np.divmod(pairs[starts], max(len(items), 1))
    dataset = Dataset(
        users=users,
        catalogue=Catalogue(items),
        matrix=binary_matrix(cols, np.bincount(rows, minlength=len(users)), len(items)),
        ratings=merged["rating"].astype(np.float32) if "rating" in merged else None,
        times=merged.get("time"),
        description=replace(description, duplicates=len(pairs) - len(starts)),
    )
    liked = np.ones(len(starts), bool)
    for role in ("label", "quantity"):
        if role in merged:
            failed = merged[role] <= 0
            dataset = dataset.unlike(failed[liked], f"{columns[role]} is 0 or less")
            liked &= ~failed
    return _by_sign(dataset, options, table.zeros or ZEROS.get(simplify(columns.get("rating", ""))))


def _numbered(table: Table, column: int, kind: str) -> tuple[tuple[str, ...], np.ndarray]:
    """The distinct ids in canonical order, and each row's place among them, or -1 for a blank."""
    distinct = table.distinct_ids(column)
    check_size(table.source, **{kind: len(distinct)})
    ordered = canonical_order(distinct.to_list())
    places = table.text(column).cast(pl.Enum(ordered), strict=False).to_physical()
    return ordered, places.cast(pl.Int64).fill_null(-1).to_numpy()


def _twins(ids: tuple[str, ...], kind: str) -> list[str]:
    """A note on ids such as 7, 007 and 7.0 side by side, which joining two exports can leave."""
    plain = pl.Series(ids, dtype=pl.String).str.replace_all(r"^0+|\.0$", "")
    twins = (~plain.is_first_distinct()).sum()
    return [f"{kind} kept apart though their ids differ only in zeros: {twins:,}"] if twins else []


def from_matrix(source: Any, options: DataOptions) -> Dataset:
    """Ids are the indices, and every column is in the catalogue. A stored zero is seen but not liked."""
    name = "the sparse matrix"
    if source.ndim != 2:
        raise DataError(f"{name} must have two dimensions, users by items")
    users, items = source.shape
    check_size(name, users=users, items=items, rows=source.nnz)
    matrix = csr_array(source, dtype=np.float32, copy=True)
    matrix.sum_duplicates()
    if not np.isfinite(matrix.data).all():
        raise DataError(f"{name} holds NaN or infinite values; remove them")
    description = Description(name, int(source.nnz), duplicates=int(source.nnz - matrix.nnz))
    dataset = Dataset(
        users=tuple(map(str, range(users))),
        catalogue=Catalogue(tuple(map(str, range(items)))),
        matrix=binary_matrix(matrix.indices, np.diff(matrix.indptr), items),
        ratings=matrix.data,
        description=description,
        listed=np.ones(items, bool),
    )
    return _by_sign(dataset, options, "seen")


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


def _by_sign(dataset: Dataset, options: DataOptions, usual_zeros: str | None) -> Dataset:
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
