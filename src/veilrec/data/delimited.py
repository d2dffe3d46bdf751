"""Delimited text as a table of strings. Every row must fit the header, or its line is named."""

import csv
import io
import re
from collections.abc import Container

import polars as pl

from veilrec.data import layouts, lists
from veilrec.data.dialect import Dialect, sniff
from veilrec.data.limits import MAX_LINE_BYTES, check_size, long_line
from veilrec.data.table import Table
from veilrec.errors import DataError

SAMPLE_LINES = 100
# Stands between fields once quotes are resolved. Text that holds it has been refused by then.
FIELD_END = "\0"
ROWS_PER_BLOCK = 250_000
# The word among numbers and empty fields.
TOTALS = r'(?i)^([\d\W]*[\t,;|])?[ "]*(grand )?(totals?|sum|summe|gesamt)[:"]*( *[\t,;|][\d\W]*| +[\d. ]+)$'


csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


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
    dialect = sniff(sample.to_list(), names, ids)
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
