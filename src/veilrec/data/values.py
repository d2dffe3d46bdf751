"""Numbers and times, however they are spelt. A column that reads in two ways is refused."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import polars as pl

from veilrec.data.options import DataOptions
from veilrec.data.table import Table, is_missing
from veilrec.errors import DataError

# For each decimal mark: the mark, and the characters that may group thousands.
MARKS = {"point": (".", ",' \u00a0\u202f"), "comma": (",", ".' \u00a0\u202f")}
ANSWERS = dict.fromkeys(("true", "yes", "like", "liked", "up"), "1")
ANSWERS |= dict.fromkeys(("false", "no", "dislike", "disliked", "down"), "0")
# A typographer's minus, an accountant's brackets, or a minus at the end.
OTHER_NEGATIVES = r"^(?:[\u2212\u2013](.+)|\((.+)\)|(.+)-)$"
PLAIN_DATES = ("%Y-%m-%d", "%d-%B-%Y", "%B-%d-%Y", "%A-%d-%B-%Y", "%A-%B-%d-%Y", "%d-%B-%y")
DATE_ORDERS = (("%d-%m-%Y", "%d-%m-%y"), ("%m-%d-%Y", "%m-%d-%y"), ("%y-%m-%d",))
DATE_LIKE = (
    r"(?i)^\d+[-/]\w+[-/]\d|^\d+\.\d+\.(\d\d|\d{4})\b|^\d{4}\.\d+\.\d"
    r"|\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-., ]+\d"
)
CLOCKS = ("", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z", " %I:%M:%S %p", " %I:%M %p")


def numbers(table: Table, column: int, options: DataOptions, strict: bool = True) -> np.ndarray:
    """Floats, NaN where missing or, unless `strict`, unreadable."""
    values = table.columns[column]
    if values.dtype.is_numeric() or values.dtype == pl.Boolean:
        return _finite(table, column, values.cast(pl.Float64), strict)
    text = table.text(column)
    plain = text.cast(pl.Float64, strict=False)
    if options.decimal != "comma" and not plain.has_nulls():
        return _finite(table, column, plain, strict)
    text = _without_missing(text).str.to_lowercase().replace(ANSWERS)
    text = text.str.replace(OTHER_NEGATIVES, "-${1}${2}${3}")
    marks = [options.decimal] if options.decimal else list(MARKS)
    readings = [_with_mark(text, *MARKS[mark]) for mark in marks]
    # With no comma in sight, 1.234 has a decimal point.
    if not text.str.contains(",", literal=True).any() and readings[0].null_count() == text.null_count():
        readings = readings[:1]
    ambiguous = "can be read in two ways; give --decimal point or --decimal comma"
    found = _only_reading(table, column, text, readings, "is not a number", ambiguous, strict)
    return _finite(table, column, found, strict)


def shares(table: Table, column: int, options: DataOptions) -> np.ndarray:
    """Numbers from 0 to 1, or percentages with their sign. NaN where missing."""
    text = table.text(column)
    columns = [*table.columns]
    columns[column] = text.str.replace(r"\s*%$", "")
    percent = text.str.ends_with("%").to_numpy()
    found = numbers(replace(table, columns=columns) if percent.any() else table, column, options)
    found = np.where(percent, found / 100, found)
    if len(outside := np.flatnonzero((found < 0) | (found > 1))):
        problem = "is not between 0 and 1; rescale the column, or write percentages with a % sign"
        raise table.error(column, int(outside[0]), problem)
    return found


def times(table: Table, column: int, options: DataOptions, strict: bool = True) -> np.ndarray:
    """Dates as seconds since 1970 and plain numbers as they are, NaN where missing."""
    values = table.columns[column]
    if values.dtype in (pl.Date, pl.Datetime):
        return _seconds(values).to_numpy()
    if not options.date_format and not looks_like_dates(table, column):
        return numbers(table, column, options, strict)
    text = _without_missing(table.text(column))
    if options.date_format:
        readings, problem = [_parse(text, [options.date_format])], f"does not fit {options.date_format!r}"
    else:
        tidy = _tidy_dates(text)
        orders = DATE_ORDERS[:1] if text.str.contains(r"^\d\d?\.\d\d?\.\d{4}").all() else DATE_ORDERS
        plain = _parse(tidy, [date + clock for date in PLAIN_DATES for clock in CLOCKS])
        rest = tidy.set(plain.is_not_null(), None)
        readings = [
            plain.fill_null(_parse(rest, [date + clock for date in order for clock in CLOCKS]))
            for order in orders
        ]
        problem = "is not a date like the others; give its form with --date-format"
    ambiguous = "can be read in two ways; give its form, such as --date-format %d/%m/%Y"
    return _only_reading(table, column, text, readings, problem, ambiguous, strict).to_numpy()


def readable_part(
    read: Callable[..., np.ndarray], table: Table, column: int, options: DataOptions
) -> np.ndarray:
    """As much of a column as `read` or `numbers` can read, and NaN for the rest."""
    found = [np.full(len(table), np.nan)]
    for own in dict.fromkeys((read, numbers)):
        with suppress(DataError):
            found.append(own(table, column, options, strict=False))
    return min(found, key=lambda values: np.isnan(values).sum())


def looks_like_dates(table: Table, column: int) -> bool:
    sample = table.columns[column].drop_nulls().head(1000)
    return sample.dtype == pl.String and bool(sample.str.contains(DATE_LIKE).any())


def _without_missing(text: pl.Series) -> pl.Series:
    text = text.str.strip_chars()
    return pl.select(pl.when(~is_missing(text)).then(text)).to_series()


def _finite(table: Table, column: int, values: pl.Series, strict: bool) -> np.ndarray:
    if len(infinite := values.is_infinite().arg_true()):
        if strict:
            raise table.error(column, infinite[0], "is not a finite number")
        values = values.clone().scatter(infinite, None)
    return values.to_numpy()


def _only_reading(
    table: Table,
    column: int,
    text: pl.Series,
    readings: list[pl.Series],
    unread: str,
    ambiguous: str,
    strict: bool,
) -> pl.Series:
    """The values on which all readings that cover the whole column agree."""
    best = min(readings, key=pl.Series.null_count)
    if strict and len(failed := (best.is_null() & text.is_not_null()).arg_true()):
        raise table.error(column, failed[0], unread)
    for other in readings:
        if other.null_count() == best.null_count() and len(differ := (other != best).arg_true()):
            raise table.error(column, differ[0], ambiguous)
    return best


def _with_mark(text: pl.Series, mark: str, groupers: str) -> pl.Series:
    valid = text.str.contains(
        rf"^[+-]?(\d*|[1-9]\d{{0,2}}([{groupers}]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?$"
    )
    plain = text.str.replace_all(f"[{groupers}]", "").str.replace(mark, ".", literal=True)
    return pl.select(pl.when(valid).then(plain.cast(pl.Float64, strict=False))).to_series()


def _tidy_dates(text: pl.Series) -> pl.Series:
    """Hyphens inside the date, one space before the clock, and none before an offset."""
    text = text.str.replace(r"(\d)T(\d)", "$1 $2").str.replace(r"\s*(Z|UTC|GMT)$", "")
    parts = text.str.extract_groups(r"^(?<date>.*?)[\s,]*(?<clock>\d\d?:\d\d.*)?$").struct.unnest()
    date = pl.col("date").str.replace(r"(\d)(st|nd|rd|th)\b", "$1").str.replace_all(r"[\s,./]+", "-")
    clock = pl.col("clock").str.replace(r"\s+([+-])", "$1")
    return parts.select(date + (" " + clock).fill_null("")).to_series()


def _parse(text: pl.Series, forms: list[str]) -> pl.Series:
    """Each value by the first form that fits it."""
    seconds = pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
    for form in forms:
        waiting = (seconds.is_null() & text.is_not_null()).arg_true()
        if not len(waiting):
            break
        try:
            parsed = text[waiting].str.to_datetime(form, time_unit="us", strict=False)
        except pl.exceptions.PolarsError:
            continue
        # %Y also takes two digits, and would put 01-02-24 in the year 24.
        fits = (parsed.dt.year() >= 1000).fill_null(False)
        seconds.scatter(waiting.filter(fits), _seconds(parsed.filter(fits)))
    return seconds


def _seconds(dates: pl.Series) -> pl.Series:
    return dates.dt.epoch("ms") / 1000
