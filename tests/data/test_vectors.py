"""Files of item vectors, their codes, and their way into a run."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import veilrec
from veilrec.data.attributes import read_vectors
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.vectors import CODE_LENGTH, VECTORS, decode, encode
from veilrec.errors import DataError

IDS = ("ant", "bee", "cow")
NUMBERS = np.array([[0.5, -1.25, 2e-5], [1.5, 0.25, -3.0], [-0.75, 2.5, 1.0]])
FORMS = {
    "columns": ("item,v1,v2,v3\n", "{},{},{},{}\n"),
    "no header": ("", "{}\t{}\t{}\t{}\n"),
    "a frame's header": (",0,1,2\n", "{},{},{},{}\n"),
    "a frame's named index": ("item,0,1,2\n", "{},{},{},{}\n"),
    "other columns": ("Unnamed: 0,id,title,year,note,x,y,z\n", "7,{},Heat,1995,a b,{},{},{}\n"),
    "another order": ("v10,v9,v8,item\n", "{3},{2},{1},{0}\n"),
    "a list": ("item,embedding\n", '{},"[{}, {}, {}]"\n'),
    "a tight list": ("item,embedding\n", '{},"[{},{},{}]"\n'),
    "a printed array": ("item,embedding\n", '{},"[ {} {}\n  {} ]"\n'),
    "RecBole": ("item_id:token\temb:float_seq\n", "{}\t{} {} {}\n"),
    "GloVe": ("", "{} {} {} {}\n"),
}


def codes_in(source):
    table = read_vectors(DataOptions(item_vectors=source))
    return table.aligned(IDS)[VECTORS]


@pytest.mark.parametrize("form", FORMS)
def test_a_file_gives_the_same_codes_however_it_was_saved(write, form):
    header, row = FORMS[form]
    text = header + "".join(row.format(item, *own) for item, own in zip(IDS, NUMBERS.tolist(), strict=True))
    assert codes_in(write(text)) == tuple(encode(NUMBERS))


def test_frames_parquet_json_and_decimal_commas_give_the_same_codes(write, tmp_path):
    listed = pl.DataFrame({"item": IDS, "vector": NUMBERS})
    listed.write_parquet(tmp_path / "v.parquet")
    listed.write_ndjson(tmp_path / "v.jsonl")
    indexed = pd.DataFrame(NUMBERS, pd.Index(IDS, name="item"))
    commas = write(indexed.to_csv(sep=";", decimal=","))
    arrayed = pd.DataFrame({"item": IDS, "vector": list(NUMBERS)})
    for source in (listed, indexed, arrayed, commas, tmp_path / "v.parquet", tmp_path / "v.jsonl"):
        assert codes_in(source) == tuple(encode(NUMBERS))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("item,x,y\na,1,2\nb,1,\n", "line 3: 'b' in item lacks some of its numbers"),
        ("item,x,y\na,1,2\nb,1,inf\n", "line 3: 'inf' in a vector is not a finite number"),
        ("item,x,y\na,1,2\nb,1,2\nc,1,two\n", "line 4: 'two' in a vector is not a number"),
        ("item,v\na,[1 2]\nb,[1 2]\nc,[1 2 3]\n", "line 4: 'c' in item has 3 numbers, where others have 2"),
        ("item,v\na,[1 2 ... 8 9]\n", "was shortened when it was printed"),
        ("item,v,w\na,[1 2],[3 4]\n", "has vectors in both 'v' and 'w'"),
        ("item,x,y\na,1,2\na,2,1\n", "is listed before with other values"),
        ("item,title\na,Heat\n", "needs an id and at least two numbers"),
        ("item,x,y\n", "has no rows"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(write, text, problem):
    with pytest.raises(DataError, match=problem):
        codes_in(write(text))


@given(
    st.integers(2, CODE_LENGTH).flatmap(lambda width: arrays(float, (3, width), elements=st.floats(-9, 9))),
    st.sampled_from([1e-30, 1, 1e300]),
)
def test_codes_keep_cosines_at_any_scale_and_depend_on_their_item_alone(vectors, scale):
    vectors = vectors.round(3)
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
    codes = codes_in(pl.DataFrame({"item": IDS, "vector": scale * vectors}))
    assert np.allclose(decode(codes) @ decode(codes).T, unit @ unit.T, atol=0.06)
    assert codes[:1] == tuple(encode(scale * vectors[:1]))


@given(st.text('0123456789-.,;e[] \t\n"nav', max_size=40))
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(f"item,v\nant,{text}\nbee,{text[::-1]}\n")
    try:
        assert np.isfinite(decode(codes_in(path))).all()
    except DataError as error:
        assert path.name in str(error)


def test_a_wide_vector_is_cut_to_a_short_code_and_widths_do_not_mix():
    wide = np.random.default_rng(0).normal(size=(2, 3072)) + 1
    codes = encode(wide)
    assert len(codes[0]) == len("3072v") + CODE_LENGTH
    assert decode(codes)[0] @ decode(codes)[1] == pytest.approx(0.5, abs=0.12)
    with pytest.raises(DataError, match="some item vectors have 1536 numbers and others 3072"):
        decode(codes + encode(wide[:, :1536]))


def test_vectors_list_the_public_items_unless_a_table_does():
    rows = pl.DataFrame({"user": ["u", "v"], "item": ["ant", "eel"]})
    vectors = pl.DataFrame({"item": IDS, "vector": NUMBERS})
    alone = load(rows, DataOptions(item_vectors=vectors))
    assert alone.catalogue.ids == (*IDS, "eel") and alone.listed.tolist() == [True, True, True, False]
    table = pl.DataFrame({"item": ["bee", "eel"], "title": ["B", "E"]})
    beside = load(rows, DataOptions(item_vectors=vectors, items=table))
    assert beside.catalogue.attributes[VECTORS] == (*encode(NUMBERS[:2]), "")
    assert beside.listed.tolist() == [False, True, True] and "items with no vector: 1" in str(
        beside.description
    )


def test_an_export_explains_a_new_item_by_the_like_whose_vector_it_has(tmp_path):
    numbers = np.random.default_rng(0).normal(size=(60, 8))
    vectors, data = (
        pl.DataFrame({"item": range(60), "vector": numbers}),
        "synthetic:users=40,items=60,rows=400",
    )
    rows = load(data).matrix
    run = veilrec.train(rows, item_vectors=vectors, test="none", sums="direct", workers=1, quiet=True)
    veilrec.export(run, tmp_path / "export")
    new = pl.DataFrame({"item": ["like 7", "like 8"], "vector": numbers[7:9]})
    lists = veilrec.recommend(
        tmp_path / "export", ["7"], item_vectors=new, candidates=new["item"], explain=True
    )
    assert lists.row(0, named=True).items() >= {"item": "like 7", "because": "You have 7"}.items()
