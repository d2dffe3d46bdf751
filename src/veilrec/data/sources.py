"""Any file or data frame as a Table."""

import io
import os
import zipfile
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from veilrec.data import delimited, layouts
from veilrec.data.files import JSON_LINES, PARQUET, WORKBOOKS, Location, locate, plain_name, read_bytes
from veilrec.data.limits import check_bytes, check_size
from veilrec.data.names import ALL_NAMES, simplify
from veilrec.data.options import DataOptions, NamedFrame
from veilrec.data.table import Table
from veilrec.errors import DataError

PATH_TYPES = (str, os.PathLike, zipfile.Path)
FRAME = "the data frame"


def read_table(
    source: Any, options: DataOptions, ids: Container[str] = (), user_lines: bool = False
) -> Table:
    """A file of any format that we read, or a data frame. `ids` tell a first row from a header."""
    if (table := frame_table(source)) is not None:
        return table
    if not isinstance(source, PATH_TYPES):
        raise DataError(f"cannot read a {type(source).__name__}; give a path or a pandas or polars frame")
    path = locate(source)
    name = plain_name(path)
    if name.endswith(PARQUET):
        return _from_polars(pl.scan_parquet(read_bytes(path)), str(path))
    notes: tuple[str, ...] = ()
    if name.endswith(WORKBOOKS):
        text, notes = _first_sheet(path)
    else:
        text = layouts.published_text(path, options.encoding)
    if name.endswith(JSON_LINES):
        return _json_lines(text, str(path))
    chosen = {simplify(name) for name in options.columns.values() if not name.isdigit()}
    table = delimited.parse(text, str(path), (ALL_NAMES | chosen) - {""}, ids, user_lines)
    return layouts.with_published_header(replace(table, notes=notes + table.notes), path)


@contextmanager
def _library_errors(source: str, *others: type[Exception]) -> Iterator[None]:
    own: tuple[type[BaseException], ...] = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)
    try:
        yield
    except own + others as error:
        raise DataError(f"cannot read {source}: {str(error).splitlines()[0]}") from error


def _first_sheet(path: Location) -> tuple[str, tuple[str, ...]]:
    """As text, since a sheet has the title rows and totals that its CSV would have."""
    import fastexcel

    content = io.BytesIO(read_bytes(path))
    with _library_errors(str(path), fastexcel.FastExcelError, zipfile.BadZipFile):
        if zipfile.is_zipfile(content):
            check_bytes(str(path), sum(entry.file_size for entry in zipfile.ZipFile(content).infolist()))
        sheets = pl.read_excel(
            content.getvalue(),
            sheet_id=0,
            has_header=False,
            infer_schema_length=0,
            drop_empty_rows=False,
            raise_if_empty=False,
        )
    filled = [name for name, sheet in sheets.items() if len(sheet)]
    text = sheets[filled[0]].write_csv(include_header=False, quote_style="always") if filled else ""
    return text, (f"only the sheet {filled[0]!r} was read, of {len(filled)}",) if filled[1:] else ()


def _json_lines(text: str, source: str) -> Table:
    if not text.lstrip().startswith("{"):
        raise DataError(f"{source} is not JSON Lines; write one object on each line, or save it as CSV")
    with _library_errors(f"{source} as JSON Lines, with one object on each line"):
        frame = pl.read_ndjson(text.encode(), infer_schema_length=None)
    nested = pl.selectors.struct() | pl.selectors.list(pl.selectors.nested())
    return _from_polars(frame.drop(nested).lazy(), source)


def frame_table(source: Any) -> Table | None:
    """The table of a pandas or polars frame, and None for anything else."""
    if isinstance(source, NamedFrame):
        source = source.frame
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return _from_polars(source.lazy(), FRAME)
    return _from_pandas(source) if hasattr(source, "iloc") and hasattr(source, "columns") else None


def _from_polars(frame: pl.LazyFrame, source: str) -> Table:
    with _library_errors(source):
        header = frame.collect_schema().names()
        check_size(source, rows=frame.select(pl.len()).collect().item(), columns=len(header))
        columns = frame.collect().get_columns()
    if not columns:
        raise DataError(f"{source} is empty")
    return Table(source, columns, header)


def _from_pandas(frame: Any) -> Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    if not len(frame.columns):
        raise DataError(f"{FRAME} is empty")
    check_size(FRAME, rows=len(frame), columns=len(frame.columns))
    unnamed = list(frame.columns) == list(range(len(frame.columns)))
    columns = [_pandas_column(column) for _, column in frame.items()]
    return Table(FRAME, columns, None if unnamed else list(map(str, frame.columns)))


def _pandas_column(column: Any) -> pl.Series:
    """Converted here, as polars' own conversion needs pyarrow for strings."""
    if column.dtype.name in ("object", "category"):
        column = column.astype(object).map(plain_cell)
        if column.dtype == object and any(isinstance(cell, list) for cell in column):
            cells = zip(column, column.isna(), strict=True)
            lists = [
                [] if blank else cell if isinstance(cell, list) else [str(cell)] for cell, blank in cells
            ]
            return pl.Series(lists, dtype=pl.List(pl.String))
    if column.dtype.kind == "M":
        return pl.Series(column.to_numpy("datetime64[us]"))
    if column.dtype.kind == "f":
        return pl.Series(column.to_numpy("f4" if column.dtype == "f4" else "f8", na_value=float("nan")))
    if column.dtype.kind in "iub" and not column.hasnans:
        return pl.Series(column.to_numpy())
    return pl.Series(column.astype("string").to_numpy(object, na_value=None).tolist(), dtype=pl.String)


def plain_cell(cell: object) -> object:
    if isinstance(cell, set | frozenset):
        cell = sorted(cell, key=str)
    if isinstance(cell, list | tuple | np.ndarray):
        return [str(plain_cell(entry)) for entry in cell]
    # As text, or a missing value would turn the whole column into floats.
    return str(int(cell)) if isinstance(cell, int | float) and cell % 1 == 0 else cell
