"""A table from any source, and the way to its columns."""

import hashlib
import json
from dataclasses import dataclass, replace

import polars as pl

from veilrec.data.names import USUAL_NAMES, simplify
from veilrec.errors import DataError

_MISSING = ["", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "\\n", "-", "?"]
_FORMULA_ERROR = r"^#([A-Z/0]+[!?]|N/A|NV)$"
_ROUNDED = r"^\d([.,]\d+)?[eE]\+\d+$"
SAMPLE_ROWS = 1000

Roles = dict[str, int]
"""The columns of the user, item, rating, label, quantity and time, where there are any."""


@dataclass(frozen=True, eq=False)
class Table:
    """`header` is None where the source has none. `lines` gives each row's line in a text file.

    `zeros` is what a rating of 0 means, in a published layout.
    """

    source: str
    columns: list[pl.Series]
    header: list[str] | None
    lines: pl.Series | None = None
    notes: tuple[str, ...] = ()
    zeros: str | None = None

    def __len__(self) -> int:
        return len(self.columns[0])

    def digest(self) -> str:
        digest = hashlib.sha256(json.dumps(self.header).encode())
        for column in range(len(self.columns)):
            digest.update(self.text(column).str.join("\0").item().encode() + b"\1")
        return digest.hexdigest()

    def sample(self, column: int) -> pl.Series:
        """The column's first values that are not blank, as text."""
        text = replace(
            self, columns=[self.columns[column].head(SAMPLE_ROWS)], header=[self.label(column)]
        ).text(0)
        return text.filter(text != "")

    def mostly(self, column: int, pattern: str) -> bool:
        """Whether nearly all of the column's first values have this pattern."""
        sample = self.sample(column)
        return sample.str.contains(pattern).sum() > 0.9 * len(sample)

    def label(self, column: int) -> str:
        return (self.header and self.header[column]) or f"column {column + 1}"

    def labels(self) -> str:
        shown = [repr(self.label(column)[:40]) for column in range(min(len(self.columns), 12))]
        return ", ".join(shown) + (", ..." if len(self.columns) > len(shown) else "")

    def error(self, column: int, row: int, problem: str) -> DataError:
        place = f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"
        value = str(self.columns[column].slice(row, 1).to_list()[0])[:60]
        return DataError(f"{self.source}, {place}: {value!r} in {self.label(column)} {problem}")

    def find(self, *roles: str) -> int | None:
        """The column with the most telling usual name for any of the roles."""
        found = (self.named(name) for role in roles for name in USUAL_NAMES[role])
        return next((column for column in found if column is not None), None)

    def named(self, name: str) -> int | None:
        header, wanted = self.header or [], simplify(name)
        found = [column for column, own in enumerate(header) if wanted and simplify(own) == wanted]
        if len(found) > 1:
            raise DataError(f"{self.source} has {len(found)} columns named {name!r}; rename all but one")
        return found[0] if found else None

    def chosen(self, choice: str) -> int:
        """The column that an option gives by name or by number."""
        if (column := self.named(choice)) is not None:
            return column
        if choice in map(str, range(1, len(self.columns) + 1)):
            return int(choice) - 1
        raise DataError(f"{self.source} has no column {choice!r}; it has {self.labels()}")

    def text(self, column: int) -> pl.Series:
        """The column as strings, empty where a value is missing."""
        values = self.columns[column]
        if values.dtype == pl.Array:
            values = values.arr.to_list()
        if values.dtype.is_float():
            # A data frame turns whole numbers into floats as soon as one is missing.
            values = values.fill_nan(None)
            if ((values == values.round()) & (values.abs() <= 2**53)).all():
                values = values.cast(pl.Int64)
        try:
            if isinstance(values.dtype, pl.List):
                values = values.cast(pl.List(pl.String)).list.join("|")
            return values.cast(pl.String).fill_null("")
        except pl.exceptions.PolarsError as error:
            raise DataError(
                f"{self.source}: {self.label(column)} holds {values.dtype}, not text or numbers"
            ) from error

    def distinct_ids(self, column: int) -> pl.Series:
        """A word for a missing value, such as NA, is an id unless all the other ids are numbers."""
        values, ids = self.columns[column], self.text(column).unique()
        if values.dtype.is_float():
            self._refuse_rounded(
                column, values.fill_nan(None).abs() >= 2 ** (24 if values.dtype == pl.Float32 else 53)
            )
        elif ids.str.contains(_ROUNDED).any():
            self._refuse_rounded(column, self.text(column).str.contains(_ROUNDED))
        ids = ids.filter((ids != "") & ~ids.str.contains(_FORMULA_ERROR))
        others = ids.filter(~is_missing(ids))
        return others if len(others) and others.str.contains(r"^[\d.]+$").all() else ids

    def _refuse_rounded(self, column: int, rounded: pl.Series) -> None:
        if len(rows := rounded.arg_true()):
            raise self.error(column, rows[0], "is an id that has been rounded; export the ids as text")


def is_missing(text: pl.Series) -> pl.Series:
    return text.str.to_lowercase().is_in(_MISSING)
