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
