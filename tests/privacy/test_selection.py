"""A private run names no item that only the data vouches for, unless a private selection chose it."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from memory_sums import direct_sums
from scipy.stats import norm

import veilrec
from veilrec.data.load import load
from veilrec.data.synthetic import generate
from veilrec.errors import RefusedError
from veilrec.privacy.clipping import Bounds
from veilrec.privacy.users import Users
from veilrec.training import selection
from veilrec.training.selection import Candidates, Selection

QUICK = {"quiet": True, "workers": 1, "sums": "direct", "test": "none"}
USERS, ITEMS = generate(1200, 80, 18000).matrix.nonzero()
ROWS = pl.DataFrame({"user": USERS, "item": ITEMS}).cast(pl.String)
TABLE = pl.DataFrame({"item": range(80)})


def with_user(*items, rows=ROWS):
    return pl.concat([rows, pl.DataFrame({"user": "0a", "item": list(items)})])


@pytest.mark.parametrize("table", [None, TABLE, TABLE.head(10)])
def test_one_users_item_is_not_named(table, tmp_path):
    run = veilrec.train(with_user("secret", "1"), tmp_path / "run", items=table, **QUICK)
    assert "secret" not in (tmp_path / "run" / "catalogue.json").read_text()
    assert len(run.catalogue) > 30 and run.result["data"]["unnamed_items"] == 81 - len(run.catalogue)
    assert run.result["privacy"]["catalogue"] == ("table" if table is TABLE else "selected")
    assert 3.99 < run.result["privacy"]["epsilon"] <= 4
    assert set(veilrec.recommend(run, run.catalogue.ids[:1])["item"]) < set(run.catalogue.ids)


def test_the_rounds_do_not_show_whether_a_table_lacks_one_users_item():
    first, second = (
        veilrec.train(with_user(item), items=TABLE, seed=0, **QUICK).result["privacy"] for item in ("1", "x")
    )
    assert first == second


def test_a_declared_catalogue_keeps_every_item():
    run = veilrec.train(with_user("secret"), public_catalogue=True, **QUICK)
    assert "secret" in run.catalogue.ids and run.result["privacy"]["catalogue"] == "declared"


def test_data_with_no_common_item_is_refused_with_the_ways_out():
    with pytest.raises(RefusedError, match=r"--items.*--public-catalogue"):
        veilrec.train(pl.DataFrame({"user": np.arange(60) // 2, "item": np.arange(60) % 40}), **QUICK)


def test_a_users_own_items_change_nobody_elses_part(monkeypatch):
    """They shift every later item's place, and could fill another user's quota."""
    monkeypatch.setattr(selection, "MOST_ITEMS", 8)

    def totals(rows):
        data = load(rows)
        candidates = Selection.of(data).candidates
        query = Candidates(np.arange(len(data.catalogue)), candidates)
        bounds = Bounds(query.shape, 1 << 14)
        total = query.clipped(Users.from_dataset(data), bounds).total() / bounds.unit
        return dict(zip(np.array(data.catalogue.ids)[candidates], total, strict=False))

    before, after = totals(ROWS), totals(with_user("!", "#", "5", *(f"new{k}" for k in range(30))))
    assert len(after.keys() - before.keys()) == 7
    assert 0.99 < np.linalg.norm([after[item] - before.get(item, 0) for item in after]) <= 1


def test_the_threshold_lets_a_lone_item_through_no_more_often_than_is_charged():
    """With a large delta, so that the chance can be counted. Most users have one item of their own."""
    rows = pl.DataFrame({"user": range(3000), "item": [*range(2000), *[5000, 5001] * 500]})
    data = load(rows)
    sums = direct_sums(Users.from_dataset(data), 4.0)
    sums.budget = sums.ledger.budget = replace(sums.budget, delta=0.5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "MOST_ITEMS", 1)
        named, _ = Selection.of(data).run(sums)
    charged = sum(charge.leak for charge in sums.ledger.charges.values())
    assert named[-2:].all() and 0 < charged <= sums.budget.leak_delta
    assert named[:-2].sum() <= 2000 * charged + norm.isf(1e-4) * np.sqrt(2000 * charged)


@pytest.mark.parametrize("settings", [{"noise_at": "silo", "silos": 2, "trainer": "dp-sgd"}, {"max_cvar": 1}])
def test_later_rounds_see_the_named_items_alone(settings, tmp_path):
    risk = TABLE.with_columns(risk=0.5) if "max_cvar" in settings else None
    veilrec.train(with_user("!"), tmp_path / "run", epsilon=8, risk=risk, **QUICK | settings)
    ids = json.loads((tmp_path / "run" / "catalogue.json").read_text())["ids"]
    assert "!" not in ids and len(veilrec.load(tmp_path / "run").model.popularity) == len(ids)


def test_a_selection_leaves_silos_the_delta_that_their_steps_can_take():
    ledger = veilrec.train(ROWS, epsilon=8, noise_at="silo", silos=2, **QUICK).ledger
    counts = [charge.leak for charge in ledger.charges.values() if charge.leak]
    assert counts and 4 * max(counts) <= ledger.budget.leak_delta / 8 * (1 + 1e-9)
