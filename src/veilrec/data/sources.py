"""Any file or data frame as a Table."""

import os
import zipfile
from collections.abc import Container
from typing import Any

import polars as pl

from veilrec.data import delimited, layouts
from veilrec.data.files import PARQUET, locate, plain_name, read_bytes, read_text
from veilrec.data.limits import check_size
from veilrec.data.names import ALL_NAMES, simplify
from veilrec.data.options import DataOptions, NamedFrame
from veilrec.data.table import Table
from veilrec.errors import DataError

PATH_TYPES = (str, os.PathLike, zipfile.Path)
FRAME = "the data frame"


def read_table(source: Any, options: DataOptions, ids: Container[str] = ()) -> Table:
    """A text file, a Parquet file, or a pandas or polars frame. `ids` tell a first row from a header."""
    if (table := frame_table(source)) is not None:
        return table
    if not isinstance(source, PATH_TYPES):
        raise DataError(f"cannot read a {type(source).__name__}; give a path or a pandas or polars frame")
    path = locate(source)
    if plain_name(path).endswith(PARQUET):
        return _from_polars(pl.scan_parquet(read_bytes(path)), str(path))
    names = ALL_NAMES | {simplify(name) for name in options.columns.values() if not name.isdigit()}
    text = read_text(path, options.encoding or layouts.published_encoding(path))
    return layouts.with_published_header(delimited.parse(text, str(path), names - {""}, ids), path)


def frame_table(source: Any) -> Table | None:
    """The table of a pandas or polars frame, and None for anything else."""
    if isinstance(source, NamedFrame):
        source = source.frame
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return _from_polars(source.lazy(), FRAME)
    return _from_pandas(source) if hasattr(source, "iloc") and hasattr(source, "columns") else None


def _from_polars(frame: pl.LazyFrame, source: str) -> Table:
    try:
        header = frame.collect_schema().names()
        check_size(source, rows=frame.select(pl.len()).collect().item(), columns=len(header))
        columns = frame.collect().get_columns()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise DataError(f"cannot read {source}: {str(error).splitlines()[0]}") from error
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
        column = column.astype(object).map(_plain_cell)
    if column.dtype.kind == "M":
        return pl.Series(column.to_numpy("datetime64[us]"))
    if column.dtype.kind == "f":
        return pl.Series(column.to_numpy("f4" if column.dtype == "f4" else "f8", na_value=float("nan")))
    if column.dtype.kind in "iub" and not column.hasnans:
        return pl.Series(column.to_numpy())
    return pl.Series(column.astype("string").to_numpy(object, na_value=None).tolist(), dtype=pl.String)


def _plain_cell(cell: object) -> object:
    if isinstance(cell, list):
        return "|".join(map(str, cell))
    # As text, or a missing value would turn the whole column into floats.
    return str(int(cell)) if isinstance(cell, int | float) and cell % 1 == 0 else cell
