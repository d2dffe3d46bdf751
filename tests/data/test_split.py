import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilrec.data import split as splitting
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out, with_test
from veilrec.data.synthetic import generate
from veilrec.errors import DataError


def frame(rows):
    return pl.DataFrame(list(rows), schema=["user", "item", "time"], orient="row")


@given(st.integers(0, 1000), st.sampled_from([10, 20, 29, 50]))
def test_a_share_of_each_user_is_held_out(pairs, seed, percent):
    dataset = generate(20, 200, 1500, seed)
    split = hold_out(dataset, DataOptions(holdout=percent / 100), seed)
    assert np.array_equal(np.diff(split.test.indptr), np.diff(dataset.matrix.indptr) * percent // 100)
    assert pairs(split.train) == pairs(dataset) - pairs(split.train, split.test)


def test_every_item_is_as_likely_to_be_held_out(monkeypatch):
    monkeypatch.setattr(splitting, "USERS_PER_BLOCK", 300)
    dataset = load(frame((user, item, 0) for user in range(2000) for item in range(5)))
    for options in (DataOptions(), DataOptions(split="time")):
        first, again, other = (hold_out(dataset, options, seed).test for seed in (0, 0, 1))
        assert (first != again).nnz == 0 < (first != other).nnz
        np.testing.assert_allclose(first.sum(axis=0), 400, atol=70)


@given(st.sampled_from(["4", "6", "00", "new"]), st.sampled_from(["0", "2", "7", "new"]))
def test_training_never_depends_on_test_items(first, second):
    earlier = [(user, str(item + 3 * user), item) for user in (0, 1) for item in range(4)]
    latest = [(0, first, 9), (1, second, 9)]
    split = hold_out(load(frame(earlier + latest)), DataOptions(split="time"), 0)
    assert split.train.fingerprint() == load(frame(earlier)).fingerprint()
    assert split.test.sum(axis=1).tolist() == [1, 1]


def test_a_held_out_item_stays_only_if_a_table_lists_it(write, pairs):
    rows = [(user, item, item) for user in "ab" for item in range(4)] + [("a", 8, 9), ("b", 9, 9)]
    options = DataOptions(split="time", items=str(write("item,title\n0,Up\n9,It\n")))
    split = hold_out(load(frame(rows), options), options, 0)
    assert split.train.catalogue.ids == ("0", "1", "2", "3", "9")
    assert pairs(split.train, split.test) == {("a", None), ("b", "9")}


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.sampled_from("0123456")), min_size=2, unique=True))
def test_last_and_future_follow_their_protocols(pairs, rows):
    options = {"items": pl.DataFrame({"item": list("0123456")})}
    data = load(frame((*row, time) for time, row in enumerate(rows)), DataOptions(**options))
    last, cut = {user: (user, item) for user, item in rows}, len(rows) * 9 // 10
    known = {user for user, _ in rows[:cut]}
    for name, train, test in (
        ("last", set(rows) - set(last.values()), set(last.values())),
        ("future", set(rows[:cut]), {row for row in rows[cut:] if row[0] in known}),
    ):
        split = hold_out(data, DataOptions(split=name), 0)
        assert (pairs(split.train), pairs(split.train, split.test)) == (train, test)
        assert split.train.users == data.users


@pytest.mark.parametrize(("name", "each"), [("last", 400), ("future", 200)])
def test_equal_times_are_cut_at_random(name, each):
    dataset = load(frame((user, item, 0) for user in range(2000) for item in range(5)))
    test = hold_out(dataset, DataOptions(split=name), 0).test
    np.testing.assert_allclose(test.sum(axis=0), each, atol=70)
    assert test[:1000].nnz == pytest.approx(test.nnz / 2, rel=0.15)


@pytest.mark.parametrize("name", ["time", "last", "future"])
def test_a_split_by_time_needs_times(name):
    with pytest.raises(DataError, match="needs a time"):
        hold_out(generate(5, 10), DataOptions(split=name), 0)


@pytest.mark.parametrize("apart", [0, 100])
def test_the_future_says_if_users_share_no_clock(apart):
    dataset = load(frame((user, item, apart * user + item) for user in range(4) for item in range(2 + user)))
    described = hold_out(dataset, DataOptions(split="future"), 0).train.description
    assert ("only number each user's rows" in str(described)) == (not apart)


def test_a_share_that_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match="takes no --holdout"):
        DataOptions(split="last", holdout=0.1)


def test_with_test_counts_what_it_cannot_score(write, pairs):
    train = load(write("user,item\na,1\nb,2\n"))
    split = with_test(train, write("user,item\na,1\na,2\nb,0\nc,1\n"), DataOptions())
    assert split.train.fingerprint() == train.fingerprint()
    assert split.test.toarray().tolist() == [[0, 1, 0], [0, 0, 1]]
    assert "no training rows: 1" in str(split.train.description)
    assert "also training rows: 1" in str(split.train.description)
    for content, message in [("a,1", "all in the training data"), ("c,1", "none of the training users")]:
        with pytest.raises(DataError, match=message):
            with_test(train, write(f"user,item\n{content}\n"), DataOptions())
