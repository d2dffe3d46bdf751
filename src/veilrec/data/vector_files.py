"""The numbers in a file of item vectors, whether they fill columns or one cell of each row."""

from dataclasses import replace

import numpy as np
import polars as pl

from veilrec.data.limits import MAX_COLUMNS
from veilrec.data.names import ALL_NAMES, simplify
from veilrec.data.options import DataOptions
from veilrec.data.table import Table, is_missing
from veilrec.data.values import numbers
from veilrec.errors import DataError

_OTHER_NAMES = ALL_NAMES | {"", "index", "unnamed0"}
_NUMBER = r"^\W?[\d.,]+([eE][-+]?\d+)?\W?$"


def headed(table: Table) -> Table:
    """A first row that counts 0, 1, 2 and so on is a data frame's header. Spaces may follow any id."""
    if table.header is None and len(table.columns) == 1:
        parts = table.text(0).str.splitn(" ", 2).struct.unnest()
        return replace(table, columns=parts.get_columns())
    if table.header is None and len(table) > 1 and len(table.columns) > 2:
        first = [table.text(column)[0] for column in range(len(table.columns))]
        counted = [list(map(str, range(start, start + len(first) - 1))) for start in (0, 1)]
        if first[1:] in counted and not any(map(str.isdigit, first[0])):
            lines = None if table.lines is None else table.lines[1:]
            return replace(table, columns=[own[1:] for own in table.columns], header=first, lines=lines)
    return table


def vectors_in(table: Table, key: int, options: DataOptions) -> np.ndarray:
    """A row for each of the table's, of zeros where it is blank."""
    if not len(table):
        raise DataError(f"{table.source} has no rows")
    # A title, a year or a data frame's row numbers are no part of a vector.
    names = [simplify(name) for name in table.header or ["v"] * len(table.columns)]
    columns = [at for at, name in enumerate(names) if at != key and name not in _OTHER_NAMES]
    listed = [at for at in columns if _is_listed(table, at)]
    if len(listed) > 1:
        both = f"{table.label(listed[0])!r} and {table.label(listed[1])!r}"
        raise DataError(f"{table.source} has vectors in both {both}; keep one column")
    if table.header:
        # By name, and v2 before v10, so that every file of one model has its numbers in one order.
        columns = sorted(
            (at for at in columns if _has_numbers(table, at)), key=lambda at: (len(names[at]), names[at])
        )
    if not listed and len(columns) < 2:
        raise DataError(f"{table.source} needs an id and at least two numbers on each row: {table.labels()}")
    lists = _lists(table, listed[0]) if listed else _joined(table, columns)
    lengths = lists.list.len().fill_null(0).to_numpy()
    width, owners = int(np.bincount(lengths, minlength=2)[1:].argmax()) + 1, np.arange(len(table))
    if not 2 <= width <= MAX_COLUMNS:
        raise DataError(f"{table.source} has vectors of {width:,} numbers, and 2 to {MAX_COLUMNS:,} are read")
    if len(odd := np.flatnonzero((lengths != width) & (lengths > 0))):
        raise table.error(key, int(odd[0]), f"has {lengths[odd[0]]} numbers, where others have {width}")
    owners = owners[lengths > 0]
    # As one column, so that all the numbers are read with the same decimal mark.
    places = pl.Series(owners + 1) if table.lines is None else table.lines.gather(owners)
    cells = Table(
        table.source,
        [lists.gather(owners).explode()],
        ["a vector"],
        pl.Series(places.to_numpy().repeat(width)),
    )
    found = np.zeros((len(table), width))
    found[owners] = numbers(cells, 0, options).reshape(-1, width)
    if len(holed := np.flatnonzero(np.isnan(found).any(1) & ~np.isnan(found).all(1))):
        raise table.error(key, int(holed[0]), "lacks some of its numbers; fill them in, or remove the row")
    return np.nan_to_num(found)


def _has_numbers(table: Table, column: int) -> bool:
    sample = table.sample(column)
    return 2 * len(sample.filter(sample.str.contains(_NUMBER))) >= max(
        1, len(sample.filter(~is_missing(sample)))
    )


def _is_listed(table: Table, column: int) -> bool:
    values = table.columns[column]
    if isinstance(values.dtype, pl.List | pl.Array) and values.dtype.inner.is_numeric():
        return True
    is_list = r"^[\[({]|\d[,;]?[ |] *[-+]?\d|\..*,.*\.|\d;"
    return not values.dtype.is_numeric() and all(
        table.mostly(column, own) for own in (is_list, r"^[^\p{L}]*([eE][-+]?\d[^\p{L}]*)*$")
    )


def _lists(table: Table, column: int) -> pl.Series:
    values = table.columns[column]
    if isinstance(values.dtype, pl.List | pl.Array) and values.dtype.inner.is_numeric():
        return values.cast(pl.List(pl.Float64))
    text = table.text(column)
    if len(cut := text.str.contains(r"\.\.\.|…").arg_true()):
        raise table.error(column, cut[0], "was shortened when it was printed; save every number")
    # Commas are decimal marks only where something else parts the numbers.
    has_decimal_commas = not text.str.contains(r"\.|,\s").any() and text.str.contains(r"\d[\s;|]+\S").any()
    return text.str.extract_all(r"[^\s;|\[\](){}" + ("]+" if has_decimal_commas else ",]+"))


def _joined(table: Table, columns: list[int]) -> pl.Series:
    is_numeric = all(table.columns[at].dtype.is_numeric() for at in columns)
    cells = {str(at): table.columns[at].cast(pl.Float64) if is_numeric else table.text(at) for at in columns}
    return pl.DataFrame(cells).select(pl.concat_list(pl.all())).to_series()
