"""Tables with one row per user or item: attributes and risk scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from veilrec.data.dataset import Attributes, Catalogue
from veilrec.data.limits import check_size
from veilrec.data.names import without_type
from veilrec.data.options import DataOptions
from veilrec.data.sources import read_table
from veilrec.data.table import Table
from veilrec.data.values import numbers
from veilrec.errors import DataError

CANONICAL = {"user": ("gender", "age", "group"), "item": ("title", "genres", "provider", "risk")}
DEFAULTS = DataOptions()


@dataclass(frozen=True, eq=False)
class AttributeTable:
    source: str
    rows: dict[str, int]
    columns: dict[str, list[str]]

    def covers(self, ids: Sequence[str]) -> int:
        """How many of the ids have a row. None at all means the wrong table, or ids spelt another way."""
        found = sum(own in self.rows for own in ids)
        if ids and not found:
            example = f"it has {next(iter(self.rows))!r}" if self.rows else "it has no rows"
            raise DataError(f"{self.source} shares no id with the data: {example}, the data has {ids[0]!r}")
        return found

    def gaps(self, ids: Sequence[str], kind: str) -> list[str]:
        """A note on the ids that have no row, if there are any."""
        missing = len(ids) - self.covers(ids)
        return [f"{kind} with no row in {self.source}: {missing:,}"] if missing else []

    def aligned(self, ids: Sequence[str]) -> Attributes:
        """One string per id in each column, empty where unknown."""
        self.covers(ids)
        rows = [self.rows.get(own) for own in ids]
        return {
            name: tuple("" if row is None else values[row] for row in rows)
            for name, values in self.columns.items()
        }


def read_attributes(source: Any, kind: str, options: DataOptions) -> AttributeTable:
    """`kind` is "user" or "item". Usual columns get their canonical names; others keep their own."""
    table = read_table(source, options)
    key = _key_column(table, kind, options)
    if table.header is None and len(table.columns) > 1:
        raise DataError(f"{table.source} needs a header line that names its columns, starting with {kind}")
    canonical = {table.find(name): name for name in CANONICAL[kind]}
    columns = {}
    for column, name in enumerate(table.header or []):
        if column == key or not name:
            continue
        text = table.text(column)
        if canonical.get(column) == "genres":
            text = _genres(text, spaced=name.endswith(":token_seq"))
        name = canonical.get(column, without_type(name))
        if name in columns:
            raise DataError(f"{table.source} has two columns named {name!r}; rename one")
        columns[name] = text
    if "risk" in columns:
        columns["risk"] = pl.Series(numbers(table, _risk_column(table, key), options)).fill_nan(None)
        columns["risk"] = columns["risk"].cast(pl.String).fill_null("")
    rows = _rows(table, key, kind, list(columns.values()))
    return AttributeTable(table.source, rows, {name: text.to_list() for name, text in columns.items()})


def read_risk(source: Any, catalogue: Catalogue, options: DataOptions = DEFAULTS) -> np.ndarray:
    """Each item's risk from 0 to 1, NaN where unknown. With no source, the catalogue's own `risk`."""
    if source is None:
        if "risk" not in catalogue.attributes:
            raise DataError("the items have no risk scores; give a file of item,risk rows with --risk")
        own = [pl.Series(catalogue.ids), pl.Series(catalogue.attributes["risk"])]
        table, options = Table("the catalogue", own, ["item", "risk"]), DEFAULTS
    else:
        table = read_table(source, options, catalogue.positions)
    key = _key_column(table, "item", options)
    column = _risk_column(table, key)
    risk = numbers(table, column, options)
    if len(outside := np.flatnonzero((risk < 0) | (risk > 1))):
        raise table.error(column, int(outside[0]), "is not between 0 and 1")
    rows = _rows(table, key, "item", [pl.Series(risk)])
    AttributeTable(table.source, rows, {}).covers(catalogue.ids)
    return np.append(risk, np.nan)[[rows.get(item, -1) for item in catalogue.ids]]


def _key_column(table: Table, kind: str, options: DataOptions) -> int:
    choice = getattr(options, f"{kind}_column")
    column = table.named(choice) if choice else None
    if column is None:
        column = table.find(kind)
        # In id,title,artist the id is the item, though an artist can be one elsewhere.
        if column is None or not table.label(column).lower().endswith(("id", "token", kind)):
            column = table.find("id", kind)
    return column or 0


def _risk_column(table: Table, key: int) -> int:
    column = table.find("risk")
    if column is None and len(table.columns) != 2:
        raise DataError(f"{table.source} has no column named risk; it has {table.labels()}")
    return 1 - key if column is None else column


def _genres(text: pl.Series, spaced: bool) -> pl.Series:
    text = text.replace({"(no genres listed)": "", "unknown": ""})
    if spaced:
        return text.str.replace_all(" +", "|")
    listed_with = r"\s*\|\s*" if text.str.contains("|", literal=True).any() else r"\s*[,;]\s*"
    return text.str.replace_all(listed_with, "|")


def _rows(table: Table, key: int, kind: str, columns: list[pl.Series]) -> dict[str, int]:
    """Each id's row. An id may repeat only with the same values."""
    check_size(table.source, **{f"{kind}s": len(table)})
    frame = pl.DataFrame({str(at): column for at, column in enumerate([table.text(key), *columns])})
    distinct = frame.with_row_index("row").filter(pl.col("0") != "")
    distinct = distinct.unique(frame.columns, keep="first", maintain_order=True)
    if len(clashes := distinct.filter(~pl.col("0").is_first_distinct())):
        raise table.error(key, clashes["row"][0], "is listed before with other values; keep one row")
    return dict(distinct.select("0", "row").iter_rows())
