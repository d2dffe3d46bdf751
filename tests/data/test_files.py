"""Files as people save them give the clean file's result, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import lzma
import tracemalloc
import zipfile
from datetime import datetime

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from veilrec.data import limits
from veilrec.data.attributes import read_attributes, read_risk
from veilrec.data.dataset import Catalogue
from veilrec.data.load import load, load_histories
from veilrec.data.options import DataOptions
from veilrec.errors import DataError

CLEAN = "user,item,rating\n007,Amélie,4.5\n7,NA,3\n7,Amélie,2.5\n"
BODY = CLEAN.partition("\n")[2]


def zipped(content):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("export/data.csv", content)
        file.writestr("__MACOSX/._data.csv", "")
    return archive.getvalue()


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": zipped}
SPELLINGS = {
    **{repr(mark): CLEAN.replace(",", mark) for mark in ("\t", ";", "|", "::", " ", "   ", ", ")},
    "decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "no header": BODY,
    "no header, decimal comma": "007;Amélie;4,5\n7;NA;3,0\n7;Amélie;2,5",
    "no header, title": "My ratings\n" + BODY,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "header case": "User ID,MOVIE_ID,Stars\n" + BODY,
    "title rows": "User item ratings,,\nDate:,2024-01-01,\n\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "spaces after quotes": 'user,rating,item\n007,4.5, "Amélie" \n7,3,NA\n7,2.5,Amélie\n',
    "joined files": CLEAN + "\ufeff" + CLEAN,
    "totals": CLEAN + "Total,,10\n",
    "totals in another column": CLEAN + "3,Sum,10\n,,\n",
    "short totals": CLEAN + '"Grand total:",3\n',
    "guarded zeros": CLEAN.replace("007", '="007"'),
    "quoted": '"","item","user","rating"\n"1","Amélie","007","4,5"\n"2","NA","7",3\n"3","Amélie","7","2,5"\n',
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_the_clean_result(write, spelling):
    assert load(write(SPELLINGS[spelling])).fingerprint() == load(write(CLEAN)).fingerprint()


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_are_read_checked_and_limited(write, monkeypatch, suffix):
    packed = PACKERS[suffix]((CLEAN + BODY * 100).encode())
    assert load(write(packed, f"a.csv.{suffix}")).fingerprint() == load(write(CLEAN)).fingerprint()
    with pytest.raises(DataError, match="cannot read"):
        load(write(packed[:-30], f"cut.csv.{suffix}"))
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1000)
    with pytest.raises(DataError, match="limit"):
        load(write(packed, f"a.csv.{suffix}"))


@pytest.mark.parametrize(
    "limit", ["MAX_ITEMS", "MAX_USERS", "MAX_ROWS", "MAX_COLUMNS", "MAX_CELLS", "MAX_FILE_BYTES"]
)
def test_limits(write, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(DataError, match="limit"):
        load(write(CLEAN))


@pytest.mark.parametrize(("row", "message"), [(b"1", "longer than"), (b"1,2\n", "1,000 rows")])
def test_too_much_is_refused_before_it_is_held(write, monkeypatch, row, message):
    path = write(gzip.compress(row * 20_000_000, 1), "big.csv.gz")
    monkeypatch.setattr(limits, "MAX_ROWS", 1000)
    tracemalloc.start()
    with pytest.raises(DataError, match=message):
        load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


def test_json_lines(write):
    rows = pl.read_csv(CLEAN.encode(), schema_overrides={"user": pl.String})
    text = rows.with_columns(style=pl.struct(size=1), images=pl.concat_list(pl.struct(url=1))).write_ndjson()
    for path in (write(text, "a.jsonl", "utf-8-sig"), write(gzip.compress(text.encode()), "a.json.gz")):
        assert load(path).fingerprint() == load(write(CLEAN)).fingerprint()
    for broken in (text[:-9], rows.write_json()):
        with pytest.raises(DataError, match="JSON Lines"):
            load(write(broken, "a.json"))


def test_a_workbook_with_a_title_dates_and_totals(write, tmp_path):
    header, days = ["user", "item", "rating", "date"], [datetime(2024, 2, 1), datetime(2024, 1, 2, 3, 4)]
    rows = [["007", 9780140328721, 4.5, days[0]], [7, "Heat, The", 3, days[1]]]
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        _, sheet, notes = (book.add_worksheet() for _ in range(3))
        notes.write(0, 0, "Notes")
        for line, row in enumerate([["Ratings"], [], header, *rows, ["Total", None, 7.5]]):
            sheet.write_row(line, 0, row)
    clean = io.StringIO()
    csv.writer(clean).writerows([header, *rows])
    dataset = load(tmp_path / "a.xlsx")
    assert dataset.fingerprint() == load(write(clean.getvalue())).fingerprint()
    assert "only the sheet 'Sheet2' was read, of 2" in str(dataset.description)


def test_a_user_called_total_stays(write):
    assert load(write(CLEAN + "total,Up,1\ntotal,NA,2\n")).users == ("7", "007", "total")


def test_a_german_spreadsheet_export(write):
    text = "Bewertungen März;;\r\n;;\r\nKunde;Artikel;Note\r\n" + BODY.replace(",", ";").replace(".", ",")
    options = DataOptions(encoding="cp1252", user_column="Kunde", item_column="Artikel", rating_column="Note")
    assert load(write(text, encoding="cp1252"), options).fingerprint() == load(write(CLEAN)).fingerprint()


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le"])
def test_an_undeclared_encoding_must_be_named(write, encoding):
    path = write(CLEAN, encoding=encoding)
    with pytest.raises(DataError, match="--encoding"):
        load(path)
    assert load(path, DataOptions(encoding=encoding)).catalogue.ids == ("NA", "Amélie")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        (",,\n,,\n", {}, "is empty"),
        ("user,item\n", {}, "no interactions"),
        (CLEAN + "\n8,Heat, The,4\n", {}, "line 6: expected 3 fields and found 4"),
        (CLEAN + "8,He", {}, "line 5: expected 3 fields and found 2"),
        ("1,2\n1,2,3\n4,5,6\n", {}, "line 1: expected 3"),
        (CLEAN + '8,"Heat,4\n9,Up,1\n', {}, "line 5: a quote"),
        ('"user"\t"item"\n"1"\t"a"b"\n', {}, "line 2: a quote"),
        ("who,what\n1,2\n", {}, "no user column among 'who', 'what'"),
        (",0,1\n0,5,7\n1,5,8\n", {}, "no user column among"),
        ("1,0,0,1,0,0,0,0,1\n" * 3, {}, "not a matrix"),
        ("who,what\nann,up\n", {}, "cannot tell"),
        ("user,item,Item\n1,2,3\n", {}, "2 columns named"),
        pytest.param(CLEAN + "x" * 1_000_001, {}, "line 5: longer than", id="long line"),
        (CLEAN + "8,9.78E+12,1\n", {}, "line 5: '9.78E.12' in item is an id that has been rounded"),
        (CLEAN, {"item_column": "film"}, "no column 'film'"),
        (CLEAN, {"item_column": "1", "user_column": "user"}, "two roles"),
        (CLEAN, {"encoding": "klingon"}, "unknown encoding"),
        (CLEAN + "8,Up,good\n", {"min_rating": 3}, "line 5: 'good' in rating is not a number"),
        ("user,item\n1,2\n", {"min_rating": 3}, "needs ratings"),
        ("1:\n7,5,2005-09-06\n8,3,2005-09-07\n", {}, "blocks of rows under `ID:` lines"),
        ("product/productId: B1\nreview/userId: A1\n", {}, "`name: value` lines"),
        ("1 3:1 9:1\n0 2:1 4:1 7:1\n", {}, "libsvm"),
        ('{"user": 1, "item": 2}\n', {}, "ends in .jsonl"),
        ("<!DOCTYPE html>\n<p>Sign in, please</p>\n", {}, "HTML"),
        ("1 2 3\n2 4\n3 5 6 7\n4 2\n", {}, "lines differ in length.*--line-per-user"),
        (CLEAN, {"k_core": 5}, "outside the 5-core"),
    ],
)
def test_refusals_name_the_cause(write, content, options, message):
    with pytest.raises(DataError, match=message) as caught:
        load(write(content), DataOptions(**options))
    assert "\n" not in str(caught.value)


def test_other_unusable_sources(write, tmp_path):
    for source, message in [
        (tmp_path / "missing.csv", "does not exist"),
        ("", "empty"),
        (write("", "folder/notes.md").parent, "not a MovieLens"),
        (write(b"PK", "book.xlsx"), "cannot read"),
        (write(b"PK", "book.numbers"), "save it as CSV"),
        (write(CLEAN, "broken.parquet"), "cannot read"),
        ([1, 2], "cannot read a list"),
    ]:
        with pytest.raises(DataError, match=message):
            load(source)


def test_an_apostrophe_against_formulas_is_no_part_of_an_id(write):
    assert load(write("user,item\n'@a,'+1+1\n'@a,'71\n")).catalogue.ids == ("'71", "+1+1")


def test_a_stray_quote_among_tabs_is_text(write):
    dataset = load(write('user\titem\n1\t"Odd" Job\n2\t12" mix\n3\tplain\n'))
    assert set(dataset.catalogue.ids) == {'"Odd" Job', '12" mix', "plain"}


def test_a_value_that_is_a_usual_name_is_no_header(write):
    assert load(write("ann,up,movie\nbob,up,movie\n")).users == ("ann", "bob")


ids = st.text("07aNé ,;|:\"'\t\n#", min_size=1, max_size=5).filter(
    lambda text: text == text.strip() and text.lower() not in ("na", "nan")
)


@given(
    rows=st.lists(st.tuples(ids, ids), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_ids_come_back_as_spelt(tmp_path_factory, pairs, rows, separator, quoting):
    path = tmp_path_factory.getbasetemp() / "ids.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([("user", "item"), *rows])
    assert pairs(load(path)) == set(rows)


pieces = ["user", "item", "rating", "risk", "time", "1", "2", "0.5", "x", "1/2/24", "::", *',,,;\t "\n\n\n\r']


@given(st.lists(st.sampled_from(pieces), max_size=25).map("".join))
def test_any_text_is_read_or_refused_in_one_line(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(text)
    catalogue = Catalogue(("1", "2"))
    for read in (
        lambda: load(path).matrix.nnz > 0,
        lambda: load_histories(path, catalogue).matrix.shape[1] == 2,
        lambda: read_risk(path, catalogue).shape == (2,),
        lambda: all(
            len(values) == 1
            for values in read_attributes(path, "user", DataOptions()).aligned(["1"]).values()
        ),
    ):
        try:
            assert read()
        except DataError as error:
            assert "\n" not in str(error)
