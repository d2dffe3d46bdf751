"""Files with no header, and lists of items, are read rightly or refused."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilrec.data.load import load, load_rows
from veilrec.data.options import DataOptions
from veilrec.errors import DataError

LISTS = {user: [(user * 7 + step * 11) % 40 for step in range(3 + user % 5)] for user in range(30)}
ROWS = [(user, item) for user, items in LISTS.items() for item in items]
PAIRS = {(str(user), str(item)) for user, item in ROWS}


def lines(form):
    return "".join(
        form.format(u=user, i=item, n=n, order=user * 2 + n % 2, r=1 + n % 5, t=1_500_000_000 + n // 9) + "\n"
        for n, (user, item) in enumerate(ROWS)
    )


def sequences(dataset):
    ids, rows = np.array(dataset.catalogue.ids).astype(int), dataset.matrix.indptr
    return {
        int(user): ids[dataset.matrix.indices[start:stop][np.argsort(dataset.times[start:stop])]].tolist()
        for user, start, stop in zip(dataset.users, rows, rows[1:], strict=False)
    }


@pytest.mark.parametrize(
    ("form", "columns", "message"),
    [
        ("{n},{u},{i},{r}", "23", "hardly any user would have two items"),
        ("{order},{u},{i}", "23", "hardly any user would have two items"),
        ("{order},{i},{u}", "32", "orders or visits of those in column 3"),
        ("{u},{n},{i}", "13", "no item would have two users"),
        ("{u},{r},{i}", "13", "only 5 items"),
        ("{r},{u},{i}", "23", "only 5 users"),
        ("{u},{t},{i}", "13", "items would be times"),
        ("{t},{u},{i}", "23", "users would be times"),
        ("{u}\t2010-10-1{r}T23:55:27Z\t30.235909\t-97.795139\t{i}", "15", "items would be times"),
        ("{u},1{r}/01/2024,{i}", "13", "items would be dates"),
        ("{u},30.2{i}59,-97.7{i}51,{i}", "14", "items would be coordinates"),
        ("{n}\t{u}\t{i}\tN1-0 N2-1", "23", "impressions"),
    ],
)
def test_a_reading_that_cannot_be_right_is_refused(write, pairs, form, columns, message):
    path = write(lines(form))
    with pytest.raises(DataError, match=f"{message}.*Its first row is '.*--user-column and --item-column"):
        load(path)
    assert pairs(load(path, DataOptions(user_column=columns[0], item_column=columns[1]))) == PAIRS


@pytest.mark.parametrize("form", ["{u},{i}", "{u} {i} {r} {t}", "{u},{i},1{n}", "{u},{i},30.2359,-97.7951"])
def test_usual_orders_pass(write, pairs, form):
    assert pairs(load(write(lines(form)))) == PAIRS


def test_a_test_file_may_have_one_row_for_each_user(write):
    path = write("".join(f"{user},{items[0]},5\n" for user, items in LISTS.items()))
    assert load_rows(path, DataOptions()).matrix.nnz == len(LISTS)


def test_amazons_orders_of_2014_and_2018(write):
    user, item = "A3KW03F707{u:03}", "B00GKJQ{i:03}"
    old, new = (load(write(lines(ids + ",{r}.0,{t}"))) for ids in (f"{user},{item}", f"{item},{user}"))
    assert old.fingerprint() == new.fingerprint()
    assert (len(new.users), new.users[0]) == (len(LISTS), "A3KW03F707000")


@pytest.mark.parametrize(
    ("header", "form", "mark"),
    [
        ("", "{} {} ", " "),
        ("", "{},{},,", ","),
        ("", "{}\t{}", ","),
        ("", "{}\t{}", " "),
        ("", '{},"{}"', ","),
        ("user,item\n", "{},{}", "|"),
        ("user items\n", "{} {}", " "),
        ("user,a,b,c,d,e,f,g\n", "{},{}", ","),
        ("user,items\n", '{},"[{}]"', ", "),
        ("user,history\n", "{},\"['{}']\"", "', '"),
        ("user_id:token\titem_id_list:token_seq\n", "{}\t{}", " "),
    ],
)
def test_lists_are_read_in_order(write, header, form, mark):
    text = "".join(form.format(user, mark.join(map(str, items))) + "\n" for user, items in LISTS.items())
    assert sequences(load(write(header + text))) == LISTS


def test_a_frames_lists():
    columns = {"user": [*LISTS, 99], "item": [*LISTS.values(), None]}
    arrays = pd.DataFrame({"user": list(LISTS), "item": list(map(np.array, LISTS.values()))})
    for frame in (pl.DataFrame(columns), pd.DataFrame(columns)):
        assert sequences(load(frame)) == LISTS | {99: []}
    assert sequences(load(arrays)) == LISTS


def test_lists_of_ratings_and_times_go_with_their_items():
    rows = pl.DataFrame({"user": [1], "item": [[7, 8, 9]], "rating": [[5, 1, 4]], "time": [[30, 20, 10]]})
    assert sequences(load(rows, DataOptions(min_rating=4))) == {1: [9, 7]}
    with pytest.raises(DataError, match="not as long"):
        load(rows.with_columns(rating=pl.Series([[5]])))


@pytest.mark.parametrize(
    "item", ["Heat, The", "1,200,300", "978 0 14 032872 1", "Blade Runner 2049", "[REC] 2"]
)
def test_an_id_with_separators_is_no_list(item):
    assert load(pl.DataFrame({"user": [1, 2], "item": item})).catalogue.ids == (item,)


def test_lines_of_one_length_could_be_a_table(write):
    short = {user: items[:3] for user, items in LISTS.items()}
    path = write("".join(f"{user} {' '.join(map(str, items))}\n" for user, items in short.items()))
    with pytest.raises(DataError, match="--line-per-user"):
        load(path)
    assert sequences(load(path, DataOptions(line_per_user=True))) == short


def test_lines_of_names(write, pairs):
    dataset = load(write("Ann Lee,Up,Toy Story\nBo,Up\n"), DataOptions(line_per_user=True))
    assert pairs(dataset) == {("Ann Lee", "Up"), ("Ann Lee", "Toy Story"), ("Bo", "Up")}


def test_a_count_is_no_user(write):
    with pytest.raises(DataError, match="number of items"):
        load(write("2 5 6\n1 7\n2 5 7\n3 5 6 8\n"), DataOptions(line_per_user=True))


def test_a_frames_sets(pairs):
    assert pairs(load(pd.DataFrame({"user": list(LISTS), "item": list(map(set, LISTS.values()))}))) == PAIRS


def test_empty_last_fields_make_no_lists(write):
    with pytest.raises(DataError, match="two items"):
        load(write(lines("{n},{u},{i},{r},{t},{r}").replace(",1\n", ",\n")))


def test_a_split_by_time_takes_pairs_in_their_order(write):
    assert sequences(load(write(lines("{u} {i}")), DataOptions(split="time"))) == LISTS


@given(st.dictionaries(st.integers(0, 99), st.lists(st.integers(0, 99), min_size=1, unique=True), min_size=1))
def test_any_lists_come_back(tmp_path_factory, lists):
    path = tmp_path_factory.getbasetemp() / "lists.txt"
    path.write_text("".join(" ".join(map(str, [user, *items])) + "\n" for user, items in lists.items()))
    assert sequences(load(path, DataOptions(line_per_user=True))) == lists
