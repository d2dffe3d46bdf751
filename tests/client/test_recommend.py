"""What `veilrec.recommend` makes of a history and of tables."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.sparse import csr_array

import veilrec
from veilrec.data.load import load_histories
from veilrec.data.synthetic import generate
from veilrec.errors import DataError, RefusedError, VeilrecError
from veilrec.models.blend.model import in_order
from veilrec.simulations.simulation import Simulation

DATA = generate(150, 30, 1500)
ITEMS = pl.DataFrame({"item": DATA.catalogue.ids, "genres": DATA.catalogue.attributes["genres"]})


@pytest.fixture(scope="module")
def rows():
    users, items = DATA.matrix.nonzero()
    return pl.DataFrame({"user": users, "item": items, "rating": 2 + np.arange(len(users)) % 4})


@pytest.fixture(scope="module")
def run(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    veilrec.train(rows, folder, items=ITEMS, min_rating=4, epsilon=np.inf, rounds=2, sums="direct", seed=0)
    return veilrec.load(folder)


def test_what_was_disliked_is_neither_shown_nor_liked(run):
    plain = veilrec.recommend(run, ["1"], top=12)["item"].to_list()
    history = pl.DataFrame({"item": ["1", *plain[:2]], "rating": [5, 1, 2]})
    assert veilrec.recommend(run, history)["item"].to_list() == plain[2:]


def test_a_private_audit_sums_as_training_did(run, rows, tmp_path):
    with mock.patch("veilrec.simulations.audit.Simulation", wraps=Simulation) as made:
        veilrec.audit(shutil.copytree(run.path, tmp_path / "run"), rows, epsilon=1, quiet=True)
    assert made.call_args.args[1].sums == "direct"


def test_a_matrix_of_ones_holds_likes(run):
    ones = csr_array(([1.0], ([0], [1])), shape=(1, 30))
    assert veilrec.recommend(run, ones)["item"].equals(veilrec.recommend(run, ["1"])["item"])


def test_unknown_items_are_reported(run):
    with pytest.warns(UserWarning, match="not matched: 'x'"):
        assert veilrec.recommend(run, ["1", "x"]).equals(veilrec.recommend(run, ["1"]))
    for history in (["x"], pd.DataFrame({"item": ["x"]})):
        with pytest.raises(DataError, match=r"no item of .* is known.*'x'.*popular items$"):
            veilrec.recommend(run, history)
    selected = replace(run, result=run.result | {"privacy": {"catalogue": "selected"}})
    with pytest.raises(DataError, match="--public-catalogue"):
        veilrec.recommend(selected, ["x"])
    assert len(veilrec.recommend(run, [])) == len(veilrec.recommend(run, ["x"], opt_out=True)) == 10


def test_a_table_of_only_new_items(run):
    new = pd.DataFrame({"item": ["new"], "genres": [ITEMS["genres"][1]]})
    assert "new" in veilrec.recommend(run, ["1"], items=new, discover=1, top=30)["item"]
    unlike = pd.DataFrame({"item": ["other"], "genres": ["Opera"]})
    ranked = veilrec.recommend(
        run, ["1"], items=pd.concat([unlike, new]), candidates=["other", "new"], explain=True
    )
    assert ranked.select("item", "because_items").rows() == [("new", "1"), ("other", "")]
    alike = veilrec.similar(run, "new", items=new, top=3)
    assert len(alike) == 3 and set(alike["basis"]) == {"model"}


def test_credits_add_up_to_the_score_and_follow_the_order(run):
    model = replace(run.model, decays=[0.3])
    users, items = (
        in_order([np.array([7, 2, 5]), np.arange(0), np.array([2, 5, 7])], 30),
        np.tile(np.arange(30), (3, 1)),
    )
    credits = model.credits(users, items)
    added = model.scores(users) - model.scores(users)[1]
    np.testing.assert_allclose([credits[:3].sum(0), credits[3:].sum(0)], added[::2], atol=1e-4)
    assert abs(credits[5]).sum() > 5 * abs(credits[2]).sum() > 0


def test_a_private_audit_lists_new_items_as_devices_do(run, rows, tmp_path):
    genres = ITEMS["genres"].to_list() * 5
    new = pl.DataFrame({"item": [f"n{at}" for at in range(150)], "genres": genres, "provider": "new"})
    copied = shutil.copytree(run.path, tmp_path / "run")
    exact, private = (
        veilrec.audit(copied, rows, items=new, **more)["providers"]["groups"]["new"]["list_share"]
        for more in ({}, {"epsilon": 100, "seed": 0, "workers": 1})
    )
    assert private == pytest.approx(exact, abs=0.03) and exact > 0.06


def test_candidates_keep_their_order_and_scores(run, tmp_path):
    every = veilrec.recommend(run, ["1"], top=30).drop("rank")
    stock = ["1", "4", "9", "28"]
    (tmp_path / "stock.csv").write_text("item,left\n" + "".join(f"{item},3\n" for item in stock * 2))
    for given in (stock, set(map(int, stock)), tmp_path / "stock.csv", pd.DataFrame({"item": stock})):
        found = veilrec.recommend(run, ["1"], candidates=given)
        assert found.drop("rank").equals(every.filter(pl.col("item").is_in(stock))) and len(found) == 3
    assert set(veilrec.recommend(run, ["1"], candidates=stock, allow_seen=True)["item"]) == set(stock)
    with pytest.warns(UserWarning, match="lacks: 'x'"):
        assert veilrec.recommend(run, ["1"], candidates=["x", "4"])["item"].to_list() == ["4"]
    for none in (["x"], []):
        with pytest.raises(VeilrecError, match="candidates"):
            veilrec.recommend(run, ["1"], candidates=none)


def test_a_plain_list_is_in_time_order(run):
    for history in (["7", "2", "5", "7"], pl.DataFrame({"item": ["7", "2", "5", "7"]})):
        assert load_histories(history, run.catalogue).times.tolist() == [2, 3, 4]
    assert load_histories({"7", "2"}, run.catalogue).times is None


@pytest.mark.parametrize("split", ["last", "future"])
def test_an_audit_rebuilds_the_split_and_a_shared_cut_is_not_exported(rows, tmp_path, split):
    pairs = tmp_path / "pairs.txt"
    rows.drop("rating").write_csv(pairs, include_header=False, separator=" ")
    run = veilrec.train(pairs, tmp_path / "run", items=ITEMS, split=split, sums="direct", workers=1)
    audit = veilrec.audit(run, pairs)
    assert audit["scored"] == "run"
    assert audit["accuracy"]["ndcg@10"] == pytest.approx(run.result["metrics"]["ndcg@10"], abs=1e-4)
    assert ("everyone's rows" in str(run)) == (split == "future")
    with pytest.raises(RefusedError, match="everyone's rows") if split == "future" else nullcontext():
        veilrec.export(run, tmp_path / "export")


def test_risk_as_a_frame(run):
    risk = pd.DataFrame({"item": range(30), "risk": [0.1, 0.9] * 15})
    shown = veilrec.recommend(run, ["1"], risk=risk, max_item_risk=0.5)["item"].cast(int)
    assert (shown % 2).to_list() == [0] * 10
