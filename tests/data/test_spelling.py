"""Ids and groups that one file spells differently from another never go unmatched in silence."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilrec.data.attributes import read_risk
from veilrec.data.load import load, load_histories
from veilrec.data.options import DataOptions
from veilrec.data.spelling import check_same_ids
from veilrec.data.split import with_test
from veilrec.errors import DataError

TRAIN = "user,item\n01,0451\n01,9780\n22,1200\n22,B00X\n"


@pytest.mark.parametrize(
    ("spelt", "meant"), [("451", "0451"), ("1200.0", "1200"), ("1 200", "1200"), ("1200.00", "1200")]
)
def test_every_reader_refuses_a_respelt_item(write, spelt, meant):
    train = load(write(TRAIN, "train.csv"))
    rows, table = (
        write(f"user,item\n22,9780\n22,{spelt}\n"),
        write(f"item,risk\n9780,0\n{spelt},1\n", "r.csv"),
    )
    for read in (
        lambda: load_histories(rows, train.catalogue),
        lambda: load_histories([9780, spelt], train.catalogue),
        lambda: with_test(train, rows, DataOptions()),
        lambda: read_risk(table, train.catalogue),
        lambda: load(train, DataOptions(items=str(table))),
    ):
        with pytest.raises(DataError, match=f"{spelt!r} where the other data has {meant!r}"):
            read()


def test_a_respelt_user_is_refused(write):
    train, rows = load(write(TRAIN, "train.csv")), write("user,item\n1,1200\n22,9780\n")
    for read in (with_test, lambda train, rows, _: load(train, DataOptions(users=str(rows)))):
        with pytest.raises(DataError, match="'1' where the other data has '01'"):
            read(train, rows, DataOptions())


@given(st.sets(st.integers(0, 2000), min_size=1), st.sampled_from(["{}.0", "{:06}", "{},00"]))
def test_numbers_are_refused_only_if_they_are_respelt(numbers, form):
    known = tuple(map(str, sorted(numbers)))
    check_same_ids("file", map(str, range(0, 3000, 7)), known)
    with pytest.raises(DataError, match="spell them alike"):
        check_same_ids("file", map(form.format, numbers), known)


def test_a_chance_likeness_among_many_new_ids_passes():
    check_same_ids("file", ["07", *map(str, range(200, 400))], tuple(map(str, range(200))))


def test_missing_values_among_numbers_are_no_ids(write, pairs):
    dataset = load(write("user,item\n1,5\nNULL,6\n2,NA\n2,#REF!\n1.0,5\n"))
    assert pairs(dataset) == {("1", "5"), ("1.0", "5")}
    assert dataset.description.dropped == {"no user or no item": 3}
    assert "users kept apart" in str(dataset.description)


def test_a_gender_is_spelt_one_way_or_is_unknown(write):
    train = load(write(TRAIN, "train.csv"))
    known = load(train, DataOptions(users=str(write("user,sex\n01,F\n22,NA\n"))))
    assert known.user_attributes["gender"] == ("F", "")
    with pytest.raises(DataError, match="gender is spelt both 'F' and 'f'"):
        load(train, DataOptions(users=str(write("user,sex\n01,F\n22,f\n"))))
