"""Rows that are not likes are seen, and stay so whatever is done to the data."""

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array

from veilrec.data.dataset import Catalogue
from veilrec.data.load import load, load_histories
from veilrec.data.options import DataOptions
from veilrec.data.split import with_test
from veilrec.errors import VeilrecError

EVENTS = "user,event,item\n1,view,1\n1,buy,1\n1,view,2\n1,Basket,3\n2,view,2\n"


@pytest.mark.parametrize(
    ("column", "yes", "no", "options"),
    [
        ("label:float", 1, 0, {}),
        ("clicked", "TRUE", "FALSE", {}),
        ("rating", 1, 0, {}),
        ("rating", 4, -1, {}),
        ("rating", 4, "\u22121", {}),
        ("qty", 2, "(2)", {}),
        ("qty", 2, "2-", {}),
        ("rating", "Up", "Down", {}),
        ("score,clicked,qty", "3,1,1", "4,0,1", {}),
        ("score,clicked,qty", "3,1,1", "4,1,0", {}),
        ("plays", 12, 0, {}),
        ("Quantity", 2, -2, {}),
        ("rating", 4, 0, {"zeros": "seen"}),
        ("rating", 4, 3, {"min_rating": 4}),
        ("rating", -2, -9, {"min_rating": -5}),
        ("rating", 0, 3, {"min_rating": 4, "zeros": "liked"}),
    ],
)
def test_seen_but_not_liked(write, pairs, column, yes, no, options):
    path = write(f"user,item,{column}\na,1,{yes}\na,2,{no}\nb,2,{yes}\n")
    for source in (path, pl.read_csv(path)):
        dataset = load(source, DataOptions(**options))
        assert pairs(dataset) == {("a", "1"), ("b", "2")}
        assert pairs(dataset, dataset.unliked) == {("a", "2")}


def test_a_matrix(pairs):
    dataset = load(coo_array(([1.0, 0.0, -1.0], ([0, 0, 0], [0, 1, 2]))))
    assert (pairs(dataset), pairs(dataset, dataset.unliked)) == ({("0", "0")}, {("0", "1"), ("0", "2")})


@pytest.mark.parametrize("options", [{}, {"rating_column": "qty"}])
def test_a_return_undoes_its_purchase(write, pairs, options):
    dataset = load(write("user,item,qty\na,1,3\na,1,-1\na,2,2\na,2,-2\n"), DataOptions(**options))
    assert pairs(dataset) == {("a", "1")}


def test_zeros_among_ratings_are_asked_about(write):
    path = write("user,item,rating\na,1,0\na,2,7\n")
    with pytest.raises(VeilrecError, match=r"--zeros liked .* --zeros seen"):
        load(path)
    assert load(path, DataOptions(zeros="liked")).matrix.nnz == 2


def test_one_bad_cell_does_not_turn_dislikes_into_likes(write):
    with pytest.raises(VeilrecError, match="line 4: 'good'"):
        load(write("user,item,rating\na,1,1\na,2,-1\na,3,good\n"))


def test_rows_are_kept_by_value(write, pairs):
    dataset = load(write(EVENTS), DataOptions(keep=["Event=buy", "event=basket"]))
    assert dataset.likers().fingerprint() == load(write("user,item\n1,1\n1,3\n")).fingerprint()
    assert pairs(load(write(EVENTS), DataOptions(keep=["event=view", "user=2"]))) == {("2", "2")}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("event=bye", "it has 'view', 'buy', 'Basket'"),
        ("kind=buy", "no column 'kind'"),
        ("buy", "COLUMN=VALUE"),
    ],
)
def test_a_rule_that_keeps_nothing_is_a_typo(write, rule, message):
    with pytest.raises(VeilrecError, match=message):
        load(write(EVENTS), DataOptions(keep=[rule]))


def test_test_rows_that_are_not_likes_are_no_targets(write, pairs):
    options = DataOptions(keep=["event=view"])
    split = with_test(load(write(EVENTS), options), write("user,item,label\n2,1,1\n2,3,0\n"), options)
    assert pairs(split.train, split.test) == {("2", "1")}


@given(
    st.dictionaries(st.tuples(st.integers(0, 4), st.integers(7, 12)), st.integers(1, 5)), st.integers(0, 2)
)
def test_every_step_carries_what_was_seen(pairs, ratings, k):
    ratings = ratings | {(user, item): 5 for user in (0, 1) for item in (9, 10)}
    rows = pl.DataFrame(
        [(*pair, own) for pair, own in ratings.items()], ["user", "item", "rating"], orient="row"
    )
    options = DataOptions(min_rating=3, k_core=k, items=pl.DataFrame({"item": [1, 9, 12]}))
    low = {(str(user), str(item)) for (user, item), own in ratings.items() if own < 3}
    for dataset in (load(rows, options), load_histories(rows, Catalogue(("12", "3", "8", "9")), options)):
        expected = {
            (user, item) for user, item in low if user in dataset.users and item in dataset.catalogue.ids
        }
        assert (set() if dataset.unliked is None else pairs(dataset, dataset.unliked)) == expected
        assert not pairs(dataset) & low


@pytest.mark.parametrize(("cell", "stray"), [('"[1, 2, 3]"', "7"), ("1|2|3", "unknown")])
def test_one_stray_cell_does_not_turn_lists_into_ids(write, pairs, cell, stray):
    path = write("user,item\n" + "".join(f"{user},{cell}\n" for user in "abc") + f"z,{stray}\n")
    assert pairs(load(path)) == {(user, item) for user in "abc" for item in "123"} | {("z", stray)}


@pytest.mark.parametrize(("no", "yes"), [(0, 1), ("false", "true"), (-1, 2)])
def test_a_label_of_an_unusual_name_is_asked_about(write, no, yes):
    def rows(liked):
        lines = (
            f"{user},{item},{yes if liked(user, item) else no}\n" for user in range(6) for item in range(6)
        )
        return write("user,item,y\n" + "".join(lines))

    path = rows(lambda user, item: (user + item) % 2)
    with pytest.raises(VeilrecError, match="'y' may say which rows are likes"):
        load(path)
    assert load(path, DataOptions(rating_column="y")).matrix.nnz == 18
    assert load(path, DataOptions(item_column="2")).matrix.nnz == 36
    assert load(rows(lambda user, item: user % 2)).matrix.nnz == 36


def test_dates_of_eight_digits_and_a_pivot_tables_total_are_no_ids(write, pairs):
    with pytest.raises(VeilrecError, match="the items would be dates"):
        load(write("1,20200111,55\n1,20200127,25\n2,20200128,25\n"))
    assert pairs(load(write("user,item,count\na,1,2\nb,1,3\nGrand Total,All,5\n"))) == {
        ("a", "1"),
        ("b", "1"),
    }
