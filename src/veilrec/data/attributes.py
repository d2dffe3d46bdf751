"""Tables with one row per user or item: attributes, vectors and risk scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from veilrec.data.dataset import Attributes, Catalogue
from veilrec.data.limits import check_size
from veilrec.data.names import without_type
from veilrec.data.options import DataOptions
from veilrec.data.sources import read_table
from veilrec.data.spelling import check_one_spelling, check_same_ids
from veilrec.data.table import Table, is_missing
from veilrec.data.values import shares
from veilrec.data.vector_files import headed, vectors_in
from veilrec.data.vectors import VECTORS, encode
from veilrec.errors import DataError

CANONICAL = {"user": ("gender", "age", "group"), "item": ("title", "genres", "provider", "risk")}
DEFAULTS = DataOptions()


@dataclass(frozen=True, eq=False)
class AttributeTable:
    source: str
    rows: dict[str, int]
    columns: Mapping[str, Sequence[str]]

    def gaps(self, ids: tuple[str, ...], kind: str) -> list[str]:
        """A note on the ids that have no row, if there are any."""
        missing = sum(own not in self.rows for own in ids)
        return [f"{kind} with no row in {self.source}: {missing:,}"] if missing else []

    def check_fits(self, ids: tuple[str, ...]) -> None:
        check_same_ids(self.source, self.rows, ids)
        if ids and self.rows.keys().isdisjoint(ids):
            example = f"it has {next(iter(self.rows))!r}" if self.rows else "it has no rows"
            raise DataError(f"{self.source} shares no id with the data: {example}, the data has {ids[0]!r}")

    def aligned(self, ids: tuple[str, ...]) -> Attributes:
        """One string per id in each column, empty where unknown."""
        rows = [self.rows.get(own) for own in ids]
        return {
            name: tuple("" if row is None else values[row] for row in rows)
            for name, values in self.columns.items()
        }

    def laid_over(self, catalogue: Catalogue, added: tuple[str, ...] = ()) -> Catalogue:
        """The catalogue with more items, and with this table's values wherever it has any."""
        ids = catalogue.ids + added
        columns = {name: own + ("",) * len(added) for name, own in catalogue.attributes.items()}
        for name, given in self.aligned(ids).items():
            columns[name] = tuple(
                new or old for new, old in zip(given, columns.get(name, given), strict=True)
            )
        return Catalogue(ids, columns)


def read_attributes(source: Any, kind: str, options: DataOptions) -> AttributeTable:
    """`kind` is "user" or "item". Usual columns get their canonical names; others keep their own."""
    table = read_table(source, options)
    key = key_column(table, kind, options)
    if table.header is None and len(table.columns) > 1:
        raise DataError(f"{table.source} needs a header line that names its columns, starting with {kind}")
    canonical = {table.find(name): name for name in CANONICAL[kind]}
    columns = {}
    for column, label in enumerate(table.header or []):
        if column == key or not label:
            continue
        name = canonical.get(column, without_type(label))
        if name in columns:
            raise DataError(f"{table.source} has two columns named {name!r}; rename one")
        columns[name] = _values(table, column, canonical.get(column), options)
    rows = _rows(table, key, kind, list(columns.values()))
    return AttributeTable(table.source, rows, {name: text.to_list() for name, text in columns.items()})


def read_vectors(options: DataOptions) -> AttributeTable:
    table = headed(read_table(options.item_vectors, options))
    key = key_column(table, "item", options)
    codes = pl.Series(encode(vectors_in(table, key, options)), dtype=pl.String)
    return AttributeTable(table.source, _rows(table, key, "item", [codes]), {VECTORS: codes.to_list()})


def with_vectors(catalogue: Catalogue, options: DataOptions) -> Catalogue:
    """The catalogue's own items, with any vectors that `options.item_vectors` has for them."""
    if options.item_vectors is None:
        return catalogue
    table = read_vectors(options)
    table.check_fits(catalogue.ids)
    return table.laid_over(catalogue)


def read_risk(source: Any, catalogue: Catalogue, options: DataOptions = DEFAULTS) -> np.ndarray:
    """Each item's risk from 0 to 1, NaN where unknown. With no source, the catalogue's own `risk`."""
    if source is None:
        if "risk" not in catalogue.attributes:
            raise DataError("the items have no risk scores; give a file of item,risk rows with --risk")
        return shares(
            Table("the catalogue", [pl.Series(catalogue.attributes["risk"])], ["risk"]), 0, DEFAULTS
        )
    table = read_table(source, options, catalogue.positions)
    key = key_column(table, "item", options)
    risk = shares(table, _risk_column(table, key), options)
    rows = _rows(table, key, "item", [pl.Series(risk)])
    AttributeTable(table.source, rows, {}).check_fits(catalogue.ids)
    return np.append(risk, np.nan)[[rows.get(item, -1) for item in catalogue.ids]]


def _values(table: Table, column: int, meaning: str | None, options: DataOptions) -> pl.Series:
    if meaning == "risk":
        return pl.Series(shares(table, column, options)).fill_nan(None).cast(pl.String).fill_null("")
    text = table.text(column).str.normalize("NFC")
    if meaning == "genres":
        return _genres(text, spaced=table.label(column).endswith(":token_seq"))
    # In any other column, NA may be North America.
    if meaning in ("gender", "age"):
        text = text.set(is_missing(text), "")
    if meaning in ("gender", "group"):
        check_one_spelling(table.source, meaning, text.unique())
    return text


def key_column(table: Table, kind: str, options: DataOptions) -> int:
    choice = options.columns.get(kind)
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
    distinct = frame.with_row_index("row").filter(pl.col("0").is_in(table.distinct_ids(key).implode()))
    distinct = distinct.unique(frame.columns, keep="first", maintain_order=True)
    if len(clashes := distinct.filter(~pl.col("0").is_first_distinct())):
        raise table.error(key, clashes["row"][0], "is listed before with other values; keep one row")
    return dict(distinct.select("0", "row").iter_rows())
