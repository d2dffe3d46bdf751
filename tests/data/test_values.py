from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilrec.data.options import DataOptions
from veilrec.data.table import Table
from veilrec.data.values import numbers, times
from veilrec.errors import DataError


def read(reader, *cells, **options):
    return reader(Table("file", [pl.Series(cells)], ["value"]), 0, DataOptions(**options)).tolist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["4,5", "3", "n/a"], [4.5, 3, np.nan]),
        (["0,276", "1,000"], [0.276, 1]),
        (["0.276", "1.000", ""], [0.276, 1, np.nan]),
        (["1,200", "1,234,567"], [1200, 1234567]),
        (["1.200", "1.234.567"], [1200, 1234567]),
        (["1 200,5", "-2e1"], [1200.5, -20]),
    ],
)
def test_numbers(cells, expected):
    np.testing.assert_array_equal(read(numbers, *cells), expected)


def test_an_ambiguous_number_needs_the_option():
    with pytest.raises(DataError, match=r"row 2: '1,200'.*--decimal"):
        read(numbers, "5", "1,200")
    assert read(numbers, "1,200", decimal="point") == read(numbers, "1.200", decimal="comma") == [1200]


@pytest.mark.parametrize("cells", [["4,5", "3.5"], ["inf"], ["1,2,3"], ["."]])
def test_bad_numbers(cells):
    with pytest.raises(DataError, match="number"):
        read(numbers, *cells)


FORMS = [
    "%Y-%m-%d %H:%M",
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y-%m-%d %H:%M:%S.%f+00:00",
    "%Y/%m/%d %H:%M",
    "%d.%m.%Y %H:%M",
    "%d/%m/%Y %H:%M:%S",
    "%m/%d/%Y %I:%M %p",
    "%d-%b-%Y %H:%M",
    "%B %d, %Y %H:%M",
    "%a, %d %b %Y %H:%M:%S GMT",
]


@given(st.datetimes(datetime(1971, 1, 1), datetime(2060, 1, 1)), st.sampled_from(FORMS))
def test_date_spellings(moment, form):
    moments = [moment.replace(second=0, microsecond=0, tzinfo=UTC), datetime(2024, 3, 25, tzinfo=UTC)]
    assert read(times, *(own.strftime(form) for own in moments)) == [own.timestamp() for own in moments]


def test_offsets_count():
    first, second = read(times, "2024-01-01T12:00:00+02:00", "2024-01-01 10:00")
    assert first == second


@pytest.mark.parametrize("cell", ["01/02/2024", "25/02/24"])
def test_an_ambiguous_date_is_refused(cell):
    with pytest.raises(DataError, match="two ways"):
        read(times, cell)


def test_date_format():
    assert read(times, "01/02/2024", date_format="%d/%m/%Y") == read(times, "2024-02-01")
    for form in ("%Y-%m-%d", "%Q"):
        with pytest.raises(DataError, match="does not fit"):
            read(times, "01/02/2024", date_format=form)


def test_mixed_day_orders_are_refused():
    with pytest.raises(DataError, match="not a date like the others"):
        read(times, "25/03/2024", "03/25/2024")
