"""Delimited text as a table of strings. The first lines show the separator and header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

import polars as pl

from veilrec.data import layouts, lists
from veilrec.data.limits import MAX_LINE_BYTES, check_size, long_line
from veilrec.data.names import simplify
from veilrec.data.table import Table
from veilrec.errors import DataError

# In order of preference: commas also occur in numbers, and bars in lists of genres.
SEPARATORS = ("\t", "::", ";", ",", "|")
MAX_TITLE_ROWS = 30
NUMBER = re.compile(r"[+-]?\d[\d.,]*")

Rows = list[list[str]]
SAMPLE_LINES = 100
# Stands between fields once quotes are resolved. Text that holds it has been refused by then.
FIELD_END = "\0"
ROWS_PER_BLOCK = 250_000
# The word among numbers, empty fields and "All".
TOTALS = (
    r'(?i)^([\d\W]*[\t,;|])?[ "]*(grand )?(totals?|sum|summe|gesamt)[:"]*( *[\t,;|][\d\W]*| +[\d. ]+)$'
    r'|^[ "]*(grand )?totals?[:"]* *[\t,;|]([\d\W]|\ball\b)*$'
)


csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


@dataclass(frozen=True)
class Dialect:
    """`start` counts the lines above the header, or above the first row. One column has no separator."""

    separator: str | None
    width: int
    start: int = 0
    header: list[str] | None = None


def _sniff(lines: list[str], names: Container[str], ids: Container[str]) -> Dialect:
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


def parse(
    text: str, source: str, names: Container[str], ids: Container[str] = (), user_lines: bool = False
) -> Table:
    """`names` are simplified names that mark a header; `ids` are values that mark a row of data."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Old Windows programs end a file with Ctrl-Z, and joining files leaves byte-order marks inside.
    lines = pl.Series("record", [text.rstrip("\x1a")]).str.split("\n").explode().str.strip_prefix("\ufeff")
    records = lines.to_frame().with_row_index("line", offset=1)
    records = records.filter(pl.col("record").str.contains(r"\S"))
    if not re.search(r"[^\s,;|\x1a]", text):
        raise DataError(f"{source} is empty")
    if len(long := records.filter(pl.col("record").str.len_bytes() > MAX_LINE_BYTES)):
        raise long_line(source, long["line"][0])
    notes = []
    last = records.tail(SAMPLE_LINES).filter(pl.col("record").str.contains(r"\w"))
    if len(last) > 1 and last["record"].str.contains(TOTALS).arg_true().to_list() == [len(last) - 1]:
        records, lines = records.filter(pl.col("line") < last["line"][-1]), lines.head(last["line"][-1] - 1)
        notes.append("a last row of totals skipped")
    sample = records["record"].head(SAMPLE_LINES)
    sample = sample.filter(sample.str.len_bytes().cum_sum() <= MAX_LINE_BYTES)
    layouts.refuse_unread(sample, source)
    dialect = _sniff(sample.to_list(), names, ids)
    start = dialect.start + 1 if dialect.header else 0
    if lists.may_head_lines(dialect.header) and (user_lines or lists.are_user_lines(sample.slice(start))):
        return lists.user_lines(records.slice(start), source)
    check_size(source, columns=dialect.width)
    titles = records["record"].head(dialect.start).str.contains(r"\w").sum()
    records = _mark_fields(records.slice(dialect.start), lines, dialect.separator, source)
    if "'" in text:
        # An apostrophe stops a spreadsheet from running a cell as a formula.
        records = records.with_columns(pl.col("record").str.replace_all(r"(^|\x00)'([-=+@])", "${1}${2}"))
    rows = _split(records.slice(1 if dialect.header else 0), dialect, source)

    notes += [f"lines above the table skipped: {titles}"] if titles else []
    fields = rows.columns[1:]
    header = dialect.header and dialect.header[: len(fields)]
    if header:
        same = [pl.col(field) == name for field, name in zip(fields, header, strict=True)]
        if repeats := rows.select(pl.all_horizontal(same).sum()).item():
            rows = rows.filter(~pl.all_horizontal(same))
            notes.append(f"repeated headers skipped: {repeats}")
    used = [at for at, field in enumerate(fields) if (header and header[at]) or (rows[field] != "").any()]
    if not used:
        raise DataError(f"{source} is empty")
    kept = range(used[0], used[-1] + 1)
    columns = [rows[fields[at]] for at in kept]
    return Table(source, columns, header and [header[at] for at in kept], rows["line"], tuple(notes))


def _mark_fields(records: pl.DataFrame, lines: pl.Series, separator: str | None, source: str) -> pl.DataFrame:
    """Put FIELD_END between the fields of each record, and take off quotes."""
    record = pl.col("record")
    if separator != "::" and records["record"].str.contains('"', literal=True).any():
        try:
            return _unquote(lines, records["line"][0], separator, source)
        except DataError:
            # Files with tabs or bars are mostly written without quoting, so a stray quote is text.
            mostly_quoted = records["record"].str.contains(r'(^|[\t|])"').sum() > len(records) / 2
            if separator not in ("\t", "|") or mostly_quoted:
                raise
    if separator == " ":
        return records.with_columns(record.str.strip_chars().str.replace_all(" +", FIELD_END))
    return records.with_columns(record.str.replace_all(separator or FIELD_END, FIELD_END, literal=True))


def _unquote(lines: pl.Series, first: int, separator: str | None, source: str) -> pl.DataFrame:
    # The strict reader would refuse spaces after a line's last quote.
    trimmed = lines.slice(first - 1).str.replace(r'([^"]") +$', "$1")
    text = io.StringIO(trimmed.str.join("\n").item())
    reader = csv.reader(text, delimiter=separator or FIELD_END, skipinitialspace=True, strict=True)
    numbers, records, line = [], [], first
    try:
        for fields in reader:
            numbers.append(line)
            records.append(FIELD_END.join(fields))
            line = first + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{source}, line {line}: a quote is not closed, or text follows it ({error})"
        ) from error
    # Some exports write ="007", so that a spreadsheet keeps the zeros.
    plain = pl.Series(records, dtype=pl.String).str.replace_all(r'(^|\x00)="([\w-]*)"', "${1}${2}")
    return pl.DataFrame({"line": numbers, "record": plain})


def _split(records: pl.DataFrame, dialect: Dialect, source: str) -> pl.DataFrame:
    """The line number and one column a field. Empty rows and empty fields past the last column go."""
    record, width = pl.col("record"), dialect.width
    needed = max(at + 1 for at, name in enumerate(dialect.header) if name) if dialect.header else width
    records = records.filter(record.str.contains(r"[^\s\x00]"))
    count = record.str.count_matches(FIELD_END, literal=True) + 1
    filled = record.str.strip_chars_end(FIELD_END + " ").str.count_matches(FIELD_END, literal=True) + 1
    misfits = records.filter(count != width).filter((count < needed) | (filled > width))
    if len(misfits):
        line, found = misfits.select("line", count).row(0)
        fix = "quote values that hold the separator" if found > width else "complete or remove the line"
        if not dialect.header and len(misfits) > len(records) / 10:
            fix = "its lines differ in length, so if each is a user and their items, give --line-per-user"
        raise DataError(f"{source}, line {line}: expected {width} fields and found {found}; {fix}")
    if needed < width:
        width = max(needed, records.select(filled.max()).item() or 0)
    check_size(source, rows=len(records), columns=width)
    fields = record.str.split_exact(FIELD_END, width - 1).struct.unnest()
    trimmed = pl.exclude("line").str.strip_chars().fill_null("")
    blocks = list(records.iter_slices(ROWS_PER_BLOCK)) or [records]
    return pl.concat(block.select("line", fields).with_columns(trimmed) for block in blocks)
