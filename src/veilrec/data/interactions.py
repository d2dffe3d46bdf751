"""From a table of rows, or a sparse matrix, to a Dataset."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from veilrec.data import filters, values
from veilrec.data.dataset import Catalogue, Dataset, Description, binary_matrix, canonical_order
from veilrec.data.limits import check_size
from veilrec.data.names import ZEROS, simplify
from veilrec.data.options import DataOptions
from veilrec.data.table import Roles, Table
from veilrec.errors import DataError

# The id given to the one person whose list has no user column.
SOLE_USER = "me"
NO_LIKE = r"(?i)^([-\u2212(]\d|0([.,]0*)?$|false$|no$|dislike|down$)"


def from_table(table: Table, roles: Roles, options: DataOptions, kept: np.ndarray | None) -> Dataset:
    """Repeats of a pair merge into one with their highest rating, latest time and net quantity."""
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
            description = description.noting(
                f"{columns.pop(role)} is unreadable and not needed ({option} shows why)"
            )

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
    order = np.argsort(pairs)
    pairs = pairs[order]
    starts = np.flatnonzero(np.diff(pairs, prepend=-1))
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
    return filters.by_sign(dataset, options, table.zeros or ZEROS.get(simplify(columns.get("rating", ""))))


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
    return filters.by_sign(dataset, options, "seen")
