import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array

from veilrec.data.dataset import Catalogue
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.errors import DataError, StorageError

rows = st.lists(st.tuples(st.integers(0, 5), st.integers(7, 12), st.integers(1, 5)), min_size=1, max_size=30)


def frame(rows):
    return pl.DataFrame(rows, schema=["user", "item", "rating"], orient="row")


def test_what_was_read(write):
    path = write("user,item,rating,time\n2,10,1,5\n2,10,4,3\n2,9,5,1\n10,9,2,7\n,9,5,1\n2,8,,1\n")
    dataset = load(path, DataOptions(min_rating=3))
    assert (dataset.users, dataset.catalogue.ids) == (("2", "10"), ("9", "10"))
    assert (dataset.ratings.tolist(), dataset.times.tolist()) == ([5, 4], [1, 5])
    assert (dataset.matrix.dtype, dataset.matrix.indices.dtype) == (np.float32, np.int32)
    record = json.loads(json.dumps(dataset.description.to_dict()))
    assert record["dropped"] == {"no user or no item": 1, "no rating": 1, "rated below 3": 1}
    assert "6 rows, 2 users, 2 items; user from user" in str(dataset.description)
    assert "for example, user '2' has item '10'" in str(dataset.description)
    assert "example" not in record
    assert "1 duplicate merged" in str(dataset.description)


def test_columns_by_name_or_number(write, pairs):
    path = write("Sales\nwhat,who\nup,ann\n")
    assert pairs(load(path, DataOptions(user_column="Who", item_column="what"))) == {("ann", "up")}
    assert pairs(load(write("5,1\n"), DataOptions(user_column="2"))) == {("1", "5")}


def test_a_third_column_of_unix_times_is_no_rating(write):
    dataset = load(write("1 5 881250949\n1 6 881250950\n"))
    assert dataset.ratings is None
    assert dataset.times.tolist() == [881250949, 881250950]


def test_unreadable_times_matter_only_when_needed(write):
    path = write("user,item,date\n1,2,01/02/2024\n")
    assert "date is unreadable" in str(load(path).description)
    with pytest.raises(DataError, match="--date-format"):
        load(path, DataOptions(split="time"))


@pytest.mark.parametrize("cell", ["unknown", "0000-00-00", "2024-02-31", "inf"])
@pytest.mark.parametrize(
    ("column", "others"),
    [
        ("date", ("2024-01-05", "2024-01-20")),
        ("date", ("1700000000", "1700000900")),
        ("rating", ("4.5", "3")),
    ],
)
def test_one_users_unreadable_cell_changes_nobody_elses_row(write, column, others, cell):
    text = f"user,item,{column}\na,1,{others[0]}\na,2,{others[1]}\n"
    without, beside = load(write(text)), load(write(f"{text}b,1,{cell}\n"))
    name = "times" if column == "date" else "ratings"
    np.testing.assert_array_equal(getattr(beside, name), [*getattr(without, name), np.nan])
    assert f"{column} is unreadable in some rows" in str(beside.description)


@given(rows, st.randoms(use_true_random=False))
def test_row_order_changes_nothing(rows, random):
    assert load(frame(rows)).fingerprint() == load(frame(random.sample(rows, len(rows)))).fingerprint()


def test_fingerprints_tell_content_apart():
    tables = [[(1, 1, 1)], [(2, 1, 1)], [(1, 2, 1)], [(1, 1, 2)]]
    assert len({load(frame(table)).fingerprint() for table in tables}) == 4


@given(rows, st.integers(2, 3))
def test_k_core_matches_removal_one_round_at_a_time(pairs, rows, k):
    rows = rows + [(user, item, 1) for user in range(5, 8) for item in range(11, 14)]
    core = {(str(user), str(item)) for user, item, _ in rows}
    for _ in rows:
        core = {p for p in core if min(sum(p[side] == q[side] for q in core) for side in (0, 1)) >= k}
    dataset = load(frame(rows), DataOptions(k_core=k))
    assert pairs(dataset) == core
    assert set(dataset.catalogue.ids) == {item for _, item in core}


def test_frames_and_parquet_match_text(write, tmp_path):
    path = write("user,item,rating,date\na,1,4.5,2024-01-13\nb,2,3,2024-02-01\nc,,1,2024-02-01\n")
    pandas, polars = pd.read_csv(path, parse_dates=["date"]), pl.read_csv(path, try_parse_dates=True)
    polars.write_parquet(tmp_path / "data.parquet")
    zoned = pandas.assign(date=pandas["date"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    sources = [pandas, pandas.convert_dtypes(), pandas.set_index("user"), zoned, polars, polars.lazy()]
    for source in [*sources, tmp_path / "data.parquet", load(path)]:
        assert load(source).fingerprint() == load(path).fingerprint()


@pytest.mark.parametrize("dtype", ["float32", "Float64", "Int8", "category", object])
def test_whole_numbers_of_any_type_are_the_same_ids(dtype):
    rows = pd.DataFrame({"user": ["a", "b"], "item": pd.Series([5.0, None]).astype(dtype)})
    assert load(rows).catalogue.ids == ("5",)


@pytest.mark.parametrize("item", [np.float32(2**24 + 1), np.float64(2**53 + 1)])
def test_ids_too_large_for_their_floats_are_refused(item):
    with pytest.raises(DataError, match="rounded"):
        load(pd.DataFrame({"user": ["a"], "item": np.array([item])}))


def test_sparse_matrix_keeps_every_column(pairs):
    dataset = load(coo_array(([2.0, 1.0, 0.0], ([0, 2, 1], [11, 2, 0])), shape=(3, 13)))
    assert pairs(dataset) == {("0", "11"), ("2", "2")}
    assert dataset.catalogue.ids == tuple(map(str, range(13)))


FOLDERS = {
    "1m": {
        "ratings.dat": "1::1::5::978300760\n",
        "users.dat": "1::F::25::10::04806\n",
        "movies.dat": "1::Été: 2, A::Action|Comedy\n2::Up::Drama\n".encode("latin-1"),
    },
    "100k": {
        "u.data": "1\t1\t5\t978300760\n",
        "u.user": "1|25|F|writer|04806\n",
        "u.item": f"1|Été: 2, A||||0|1|0|0|0|1{'|0' * 13}\n2|Up||||1{'|0' * 18}\n".encode("latin-1"),
    },
    "csv": {
        "ratings.csv": "userId,movieId,rating,timestamp\n1,1,5.0,978300760\n",
        "users.csv": "id,Sex,Age\n1,F,25\n",
        "movies.csv": 'movieId,title,genres\n1,"Été: 2, A",Action|Comedy\n2,Up,(no genres listed)\n',
    },
    "recbole": {
        "x.inter": "user_id:token\titem_id:token\n1\t1\n",
        "x.user": "user_id:token\tage:token\tgender:token\n1\t25\tF\n",
        "x.item": "item_id:token\tmovie_title:token_seq\tclass:token_seq\n"
        "1\tÉté: 2, A\tAction Comedy\n2\tUp\t\n",
    },
}


@pytest.mark.parametrize("layout", FOLDERS)
def test_folders_bring_their_tables(write, tmp_path, layout):
    for name, content in FOLDERS[layout].items():
        write(content, name)
    dataset = load(tmp_path)
    assert dataset.catalogue.attributes["title"] == ("Été: 2, A", "Up")
    assert dataset.catalogue.attributes["genres"][0] == "Action|Comedy"
    assert (dataset.user_attributes["gender"], dataset.user_attributes["age"]) == (("F",), ("25",))
    assert "1 item (2 in the catalogue)" in str(dataset.description)


def test_movietweetings_as_published(write, tmp_path):
    write("1::0002844::0::1365029107\n1::0004936::9::1365029108\n", "ratings.dat")
    write("0002844::Fantômas (1913)::Crime\n0004936::The Bank (1915)::\n0004936::Bank::\n", "movies.dat")
    write("1::177651718\n", "users.dat")
    dataset = load(tmp_path)
    assert dataset.catalogue.attributes["title"] == ("Fantômas (1913)", "The Bank (1915)")
    assert dataset.ratings.tolist() == [0, 9]


def test_book_crossing_as_published(write, tmp_path):
    write('"User-ID";"ISBN";"Book-Rating"\n"1";"01X";"0"\n"1";"02X";"7"\n', "BX-Book-Ratings.csv")
    write('"User-ID";"Location";"Age"\n"1";"köln \\"n/a\\"";NULL\n', "BX-Users.csv", "latin-1")
    write('"ISBN";"Book-Title"\n"01X";"\\"É\\" &amp; B"\n"02X";"C\\\\"\n', "BX-Books.csv", "latin-1")
    dataset = load(tmp_path)
    assert dataset.catalogue.attributes["title"] == ('"É" &amp; B', "C\\")
    assert (dataset.matrix.nnz, dataset.user_attributes["age"]) == (2, ("",))


def test_only_a_tables_items_are_listed(write, tmp_path):
    path = write("user,item\n1,1\n1,2\n", "ratings.csv")
    assert load(path).listed is None
    write("item\n2\n3\n", "items.csv")
    assert load(tmp_path).listed.tolist() == [False, True, True]
    assert load(load(tmp_path), DataOptions(items=pl.DataFrame({"item": [2]}))).listed.tolist() == [0, 1, 1]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_a_frame_stands_for_a_tables_path(write, kind):
    rows, titles = frame([(1, 7, 5)]), {"item": [7, 8], "title": ["Up", "Heat"]}
    options = DataOptions(items=kind(titles), users=kind({"user": [1], "sex": ["F"]}))
    files = DataOptions(items=write("item,title\n7,Up\n8,Heat\n"), users=write("user,sex\n1,F\n", "u.csv"))
    assert load(rows, DataOptions(**options.model_dump())).fingerprint() == load(rows, files).fingerprint()
    assert options.items == DataOptions(items=kind(titles)).items
    assert options.items != DataOptions(items=kind(titles | {"item": [8, 7]})).items
    with pytest.raises(DataError, match="give it again"):
        load(rows, DataOptions.model_validate_json(options.model_dump_json()))


@given(st.dictionaries(st.text(), st.text()))
def test_catalogue_round_trip(tmp_path_factory, titles):
    path = tmp_path_factory.getbasetemp() / "catalogue.json"
    catalogue = Catalogue(tuple(titles), {"title": tuple(titles.values())})
    catalogue.write(path)
    assert Catalogue.read(path) == catalogue


@pytest.mark.parametrize(
    "change",
    [{"format": 2}, {"ids": [1]}, {"ids": ["a", "a"]}, {"attributes": {"title": []}}, {"attributes": 3}],
)
def test_damaged_catalogue(write, change):
    with pytest.raises(StorageError):
        Catalogue.read(write(json.dumps({"format": 1, "ids": ["a"], "attributes": {}} | change)))


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("ml-100k", (100_000, 943, 1682)),
        ("ml-1m", (1_000_209, 6040, 3706)),
        ("ml-latest-small", (100_836, 610, 9724)),
        ("recbole-ml-100k", (100_000, 943, 1682)),
        ("lastfm-2k", (92_834, 1892, 17_632)),
    ],
)
def test_public_data(real_data, name, counts):
    if not (real_data / name).exists():
        pytest.skip(f"VEILREC_DATA has no {name}")
    dataset = load(real_data / name)
    assert (dataset.matrix.nnz, len(dataset.users), dataset.description.items) == counts
    assert all(dataset.catalogue.attributes["title"])
