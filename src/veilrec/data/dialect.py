"""Work out a text table's separator and header from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from veilrec.data.names import simplify

# In order of preference: commas also occur in numbers, and bars in lists of genres.
SEPARATORS = ("\t", "::", ";", ",", "|")
MAX_TITLE_ROWS = 30
NUMBER = re.compile(r"[+-]?\d[\d.,]*")

Rows = list[list[str]]


@dataclass(frozen=True)
class Dialect:
    """`start` counts the lines above the header, or above the first row. One column has no separator."""

    separator: str | None
    width: int
    start: int = 0
    header: list[str] | None = None


def sniff(lines: list[str], names: Container[str], ids: Container[str]) -> Dialect:
    """`names` are simplified names that mark a header; `ids` are values that mark a row of data."""
    separator = _separator(lines, names)
    rows = _cells(lines, separator)
    start = _named_header(rows, names, 2 if any(sum(map(bool, row)) > 1 for row in rows) else 1)
    if start is not None:
        return Dialect(separator, len(rows[start]), start, rows[start])
    width = _usual_width(rows)
    start = next((line for line, row in enumerate(rows) if not _is_title(row, width)), 0)
    is_header = not any(cell in ids for cell in rows[start]) and _stands_out(rows[start], rows[start + 1 :])
    return Dialect(separator, width, start, rows[start] if is_header else None)


def _cells(lines: list[str], separator: str | None) -> Rows:
    if separator == "::":
        lines, separator = [line.replace("::", "\0") for line in lines], "\0"
    if separator == " ":
        lines = [line.strip() for line in lines]
    rows = (next(csv.reader([line], delimiter=separator or "\0", skipinitialspace=True)) for line in lines)
    return [[cell.strip() for cell in row] for row in rows]


def _separator(lines: list[str], names: Container[str]) -> str | None:
    scores = {}
    for separator in SEPARATORS:
        rows = _cells(lines, separator)
        header, width = _named_header(rows, names, 2), _usual_width(rows)
        if header is not None and (width > 1 or _named(rows[header], names) > 1):
            scores[separator] = (_named(rows[header], names), 0)
        elif width > 1:
            scores[separator] = (0, sum(len(row) == width for row in rows if any(row)))
    if scores:
        return max(scores, key=lambda separator: scores[separator])
    # Spaces also occur inside ids, so they separate only where what they leave looks like ids or names.
    first, *rest = [row for row in _cells(lines, " ") if any(row)] or [[]]
    if simplify("".join(first)) in names or _usual_width([first, *rest]) < 2:
        return None
    numbered = all(_has_digit(cell) for row in rest or [first] for cell in row[:2])
    return " " if numbered or _named(first, names) > 1 else None


def _usual_width(rows: Rows) -> int:
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _named(row: list[str], names: Container[str]) -> int:
    return len({name for name in map(simplify, row) if name in names})


def _named_header(rows: Rows, names: Container[str], least_cells: int) -> int | None:
    """The first row with the most usual names. One name alone might be a value, such as the type `movie`."""
    best, most = None, 0
    for line, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if sum(map(bool, row)) < least_cells:
            continue
        count = _named(row, names)
        if count == 1 and (any(map(NUMBER.fullmatch, row)) or _recurs(row, rows, names)):
            count = 0
        if count > most:
            best, most = line, count
        elif any(row) and NUMBER.fullmatch(row[0]):
            break
    return best


def _recurs(row: list[str], rows: Rows, names: Container[str]) -> bool:
    column = next(column for column, cell in enumerate(row) if simplify(cell) in names)
    return any(other != row and other[column : column + 1] == [row[column]] for other in rows)


def _is_title(row: list[str], width: int) -> bool:
    if not any(row) or row[0].startswith("# "):
        return True
    return not NUMBER.fullmatch(row[0]) and (len(row) != width or sum(map(bool, row)) < min(width, 2))


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _stands_out(first: list[str], below: Rows) -> bool:
    """Whether a row has words above a column of numbers, as a header of unusual names does."""
    # pandas numbers its unnamed columns, and leaves the cell above its index blank.
    if len(first) > 2 and first == ["", *map(str, range(len(first) - 1))]:
        return True
    if any(cell[:1].isdigit() for cell in first):
        return False
    for column, cell in enumerate(first):
        values = [row[column] for row in below if len(row) > column and row[column]]
        looks_like_data = NUMBER.fullmatch if _has_digit(cell) else _has_digit
        if cell and values and all(map(looks_like_data, values)):
            return True
    return False
