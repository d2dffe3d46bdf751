"""A user's items on one line or in one cell, as a row for each."""

from dataclasses import replace

import numpy as np
import polars as pl

from veilrec.data.limits import check_size
from veilrec.data.names import ALL_NAMES, LIST_NAMES, USUAL_NAMES, simplify
from veilrec.data.options import DataOptions
from veilrec.data.table import Roles, Table
from veilrec.errors import DataError

_ID = r"[\w-]*\d[\w-]*"
_MARKS = r"[\t,;|]"
_JOINS = (r"\s+", ", *", "; *", r"\|")
_BRACKETED = r"(?s)^(\[.*\]|\(.*\)|\{.*\})$"
_GROUPED_NUMBER = r"^\d{1,3}([, ]\d{3})*$"
# A row number, user, item, rating and time.
_WIDEST_ROW = 5


def may_head_lines(header: list[str] | None) -> bool:
    """Whether a header allows that all after a line's user is items, as `user,items` or `user,1st,2nd` do."""
    first, *rest = map(simplify, header or ["user"])
    return first in USUAL_NAMES["user"] and (len(rest) < 2 or ALL_NAMES.isdisjoint(rest))


def are_user_lines(sample: pl.Series) -> bool:
    """Whether lines hold only ids, each line under a new one, in numbers that no table would have."""
    ids, lines = sample.str.extract_all(_ID), sample.str.strip_chars_end(" \t,;|")
    widths = ids.list.len()
    return bool(
        any(lines.str.contains(rf"^\s*{_ID}([\s,;|:]+{_ID}({mark}{_ID})*)?$").all() for mark in _JOINS)
        and ids.list.first().is_unique().all()
        and (widths > _WIDEST_ROW).any()
        and widths.unique_counts().sort()[-1] < 0.9 * len(sample)
        # A table can leave its last few fields empty, unless spaces separate them.
        and (widths.n_unique() > 3 or lines.str.contains(r"\w \w").any())
    )


def user_lines(records: pl.DataFrame, source: str) -> Table:
    lines = records["record"].str.replace_all('"', "", literal=True)
    user = r"[^\s,;|:]*\d[^\s,;|:]*|[^\t,;|:]+" if lines.str.contains(_MARKS).any() else r"[^\s:]+"
    parts = lines.str.extract_groups(rf"^\s*(?<user>{user})[\s,;|:]*(?<items>.*)$").struct
    columns = [parts["user"].str.strip_chars(), _entries(parts["items"])]
    if len(lines) > 3 and (columns[0] == columns[1].list.len().cast(pl.String)).all():
        raise DataError(
            f"{source} starts each line with its number of items, as CiteULike does; put the user there"
        )
    return Table(source, columns, ["user", "items"], records["line"], ("read as one line for each user",))


def in_order(table: Table, roles: Roles) -> tuple[Table, Roles]:
    """With no times, a row's place among its user's rows is its time."""
    if "time" in roles:
        return table, roles
    places = pl.int_range(1, pl.len() + 1)
    order = pl.select(user=table.text(roles.get("user", roles["item"]))).select(
        places.over("user") if "user" in roles else places
    )
    header = [*map(table.label, range(len(table.columns))), "their order"]
    ordered = replace(table, columns=[*table.columns, order.to_series()], header=header)
    return ordered, roles | {"time": len(table.columns)}


def holds_lists(table: Table, column: int, options: DataOptions) -> bool:
    if _is_nested(table.columns[column]) or options.line_per_user:
        return True
    cells = table.sample(column)
    if cells.str.contains(_GROUPED_NUMBER).all():
        return False
    if simplify(table.label(column)) in LIST_NAMES and cells.str.contains(r"\S[,;|]\S").any():
        return True
    lengths = _entries(cells).list.len()
    # Spaces are also written inside ids such as ISBNs, but then few, and as many in each.
    marked = cells.str.contains(_MARKS).any() or lengths.n_unique() > 1 or (lengths > _WIDEST_ROW).any()
    several_ids = cells.str.contains(rf"^{_ID}([\s,;|]+{_ID})+$")
    return bool(marked and (lengths > 2).any() and several_ids.sum() > len(cells) / 2)


def _is_nested(column: pl.Series) -> bool:
    """A frame's column of lists, or one that was saved as text."""
    sample = column.head(1000)
    if sample.dtype != pl.String:
        return sample.dtype in (pl.List, pl.Array)
    bracketed = sample.filter(sample != "").str.contains(_BRACKETED)
    return bool(sample.str.contains(r"^\[.*[, ]").any() and bracketed.sum() > len(bracketed) / 2)


def _entries(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String:
        return cells.arr.to_list() if cells.dtype == pl.Array else cells
    if _is_nested(cells):
        # As Python prints a list, or numpy an array.
        entry = r"""'[^']*'|"[^"]*"|[^\s,\[\](){}]+"""
        return cells.str.extract_all(entry).list.eval(pl.element().str.strip_chars("'\""))
    marked = cells.str.contains(_MARKS).any()
    return cells.str.extract_all(r"[^\s,;|]([^\t,;|]*[^\s,;|])?" if marked else r"\S+")


def exploded(table: Table, roles: Roles) -> Table:
    """A row for each item. Ratings and times may be lists too. An empty list leaves a row with no item."""
    item = roles["item"]
    nested = {item} | {roles[role] for role in ("rating", "time") if role in roles}
    lists = {at: table.columns[at] for at in nested if at == item or _is_nested(table.columns[at])}
    lists = {at: _entries(own if own.dtype.is_nested() else table.text(at)) for at, own in lists.items()}
    lengths = lists[item].list.len().fill_null(0)
    check_size(table.source, rows=int(lengths.sum()))
    for at, own in lists.items():
        if len(uneven := (own.list.len().fill_null(0) != lengths).arg_true()):
            raise table.error(at, uneven[0], f"is not as long as the list in {table.label(item)}")
    rows = np.repeat(np.arange(len(table)), np.maximum(lengths.to_numpy(), 1))
    flat = {at: own.explode(empty_as_null=True) for at, own in lists.items()}
    columns = [flat[at] if at in flat else own.gather(rows) for at, own in enumerate(table.columns)]
    return replace(table, columns=columns, lines=None if table.lines is None else table.lines.gather(rows))
