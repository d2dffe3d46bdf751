import numpy as np
import pandas as pd
import polars as pl
import pytest

from veilrec.data.dataset import Catalogue
from veilrec.data.load import load_histories
from veilrec.data.options import DataOptions
from veilrec.errors import DataError

CATALOGUE = Catalogue(
    ("1", "4", "5", "50", "260", "B00X"), {"title": ("Up", "Four", "Five", "Heat", "Alien 3", "Book")}
)


@pytest.mark.parametrize(
    "content",
    [
        "260\n1\n",
        "Movie ID\n260\n1\n",
        "my films\n260\n1\n",
        "item,\n260,\n1,\n",
        "260,5\n1,4\n",
        "260;4,5\n1;4,0\n",
        "260,5,978300760\n1,4,978300761\n",
        "260,Alien 3\n1,Up\n",
        "Alien 3,260\nUp,1\n",
        "id,title\n260,Alien 3\n1,Up\n",
        "title,movieId,rating,year\nAlien 3,260,5,1992\nUp,1,4,2009\n",
    ],
)
def test_one_persons_list(write, pairs, content):
    assert pairs(load_histories(write(content), CATALOGUE)) == {("me", "260"), ("me", "1")}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("B00X\n1\n", {("me", "B00X"), ("me", "1")}),
        ("1,4\n1,5\n", {("1", "4"), ("1", "5")}),
        ("1,260,5\n4,50,3\n", {("1", "260"), ("4", "50")}),
        ("1\t260\t5\t978300760\n", {("1", "260")}),
        ("ann,260\n", {("ann", "260")}),
    ],
)
def test_no_header(write, pairs, content, expected):
    assert pairs(load_histories(write(content), CATALOGUE)) == expected


@pytest.mark.parametrize("content", ["item\n", "item,rating", "user,item\n"])
def test_a_header_alone_is_a_new_user(write, content):
    assert load_histories(write(content), CATALOGUE).matrix.toarray().tolist() == [[0] * 6]


def test_users_stay_when_their_items_go(pairs):
    rows = pl.DataFrame({"user": list("abcc"), "item": ["261", "1", "50", "4"], "rating": [5, 1, 4, 3]})
    histories = load_histories(rows, CATALOGUE, DataOptions(min_rating=3, k_core=5))
    assert histories.users == ("a", "b", "c")
    assert pairs(histories) == {("c", "50"), ("c", "4")}
    assert histories.ratings.tolist() == [3, 4]
    assert histories.description.dropped == {"rated below 3": 1, "item not in the catalogue": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("shopper,item\nann,1\nann,4\nbob,5\n", "'shopper' may be one"),
        ("1,260\n4,50\n", "add a header"),
        ("1,50,260\n", "on one line"),
        ("user,thing\n1,4\n", "no item column"),
        ("", "is empty"),
    ],
)
def test_ambiguous_histories(write, content, message):
    with pytest.raises(DataError, match=message):
        load_histories(write(content), CATALOGUE)


@pytest.mark.parametrize(
    "history",
    [
        np.array([260, 1]),
        np.array([260.0, 1.0]),
        pd.Series(["260", "1"], index=[4, 5]),
        pd.Series([5, 4], pd.Index([260, 1], name="movieId"), name="rating"),
        pl.Series([260, 1]),
        ["alien 3", 1],
    ],
)
def test_arrays_and_series(pairs, history):
    assert pairs(load_histories(history, CATALOGUE)) == {("me", "260"), ("me", "1")}


FILMS = {
    "1": "Matrix, The (1999)",
    "2": "Heat (1995)",
    "3": "Heat (1972)",
    "4": "Amélie (Fabuleux destin d'Amélie Poulain, Le) (2001)",
    "5": "300 (2007)",
    "300": "Tom & Jerry (1992)",
}
BY_TITLE = Catalogue(tuple(FILMS), {"title": tuple(FILMS.values())})


@pytest.mark.parametrize(
    ("content", "items", "unmatched"),
    [
        ("title\nthe matrix\nAmelie\nTom and Jerry\n", "1 4 300", []),
        ("title\n300\nHeat (1972)\n", "5 3", []),
        (
            "title\nHeat\nUp\nThe Matrix (Film, #1)\n",
            "1",
            ["Up (no such title)", "Heat (2 items have this title)"],
        ),
        ("Const,Title,Year\ntt1,Heat,1995\ntt2,Heat,1972\ntt3,300,1962\n", "2 3", ["300 (no such title)"]),
        ("Date,Name,Year,URI\n2020-01-13,Heat,1995,a\n2020-01-14,Heat,1972,b\n", "2 3", []),
        pytest.param(
            "Book Id,Title\n2,The Matrix\n1,Amélie\n3,Up\n", "1 4", ["Up (no such title)"], id="chance"
        ),
        pytest.param("item,title\n1,Matrix\n2,Heat (1995)\n9,Amélie\n", "1 2", ["9"], id="own ids"),
        pytest.param("item,title\n1,Loved it\n2,Too long\n", "1 2", [], id="titles of reviews"),
        ("Heat,1972\nAmélie,2001\n", "3 4", []),
        ("Name,Rewatch,Watched,URI\nAmélie,,2020-01-13,a://1\nAmélie,Yes,2020-02-13,a://2\n", "4", []),
        ("Amélie,Album,Song,01 Sep 2017 03:03\nThe Matrix,Album,Song,02 Sep 2017 03:03\n", "4 1", []),
    ],
)
def test_titles_stand_in_for_ids(write, pairs, content, items, unmatched):
    histories = load_histories(write(content), BY_TITLE)
    assert pairs(histories) == {("me", item) for item in items.split()}
    assert list(histories.description.unmatched) == unmatched


NAMED = {"user_column": "Kunde", "item_column": "Artikel", "rating_column": "Note", "keep": ["Art=Kauf"]}
NUMBERED = {"user_column": "2", "item_column": "1"}


@pytest.mark.parametrize(
    ("settings", "content", "liked"),
    [
        (NAMED | {"min_rating": 4}, "Kunde,Artikel,Note,Art\nme,1,5,Kauf\nme,4,1,Kauf\nme,5,5,Klick\n", "1"),
        (NAMED | {"min_rating": 4}, "item\n1\n4\n", "1 4"),
        (NAMED | {"min_rating": 4}, "item,liked\n1,1\n4,0\n", "1"),
        (NAMED | {"min_rating": 4}, "item,rating\n1,1\n4,1\n", ""),
        ({"zeros": "liked"}, "item,rating\n1,0\n4,8\n", "1 4"),
        (NUMBERED, "1,me,5\n50,me,4\n", "1 50"),
        (NUMBERED, "1,5\n50,5\n", "1 50"),
    ],
)
def test_a_history_is_read_as_the_runs_data_was(write, pairs, settings, content, liked):
    histories = load_histories(write(content), CATALOGUE, DataOptions().as_trained(settings))
    assert pairs(histories) == {("me", item) for item in liked.split()}


def test_one_users_ids_do_not_decide_how_anothers_are_read(write, pairs):
    rows = "user,item,title\na,2,The Matrix\n"
    others = "z,1,The Matrix\nz,2,Heat (1995)\nz,4,Amélie\n"
    assert pairs(load_histories(write(rows), BY_TITLE)) == {("a", "1")}
    assert pairs(load_histories(write(rows + others), BY_TITLE)) == {("a", "1"), *(("z", i) for i in "124")}
