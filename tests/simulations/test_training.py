import math

import numpy as np
import pandas as pd
import pytest
from opacus.accountants import PRVAccountant

import veilrec
from veilrec.data.load import load
from veilrec.errors import SettingsError
from veilrec.storage import pack_arrays

DATA = "synthetic:users=700,items=80,rows=14000"


def train(data=DATA, **settings):
    return veilrec.train(data, quiet=True, **settings)


def weights(run):
    return pack_arrays(run.model.state())


def rows(data=DATA):
    dataset = load(data)
    users, items = dataset.matrix.nonzero()
    return pd.DataFrame(
        {"user": np.take(dataset.users, users), "item": np.take(dataset.catalogue.ids, items)}
    )


@pytest.fixture(scope="module")
def run():
    return train("synthetic:users=2000,items=150,rows=50000", workers=1)


def test_the_default_run_is_private_and_beats_popularity(run):
    privacy, metrics = run.result["privacy"], run.result["metrics"]
    assert (privacy["unit"], privacy["noise_source"], privacy["private"]) == ("user", "secure", True)
    assert 3.99 < privacy["epsilon"] <= 4 and privacy["delta"] == 1e-5
    assert metrics["ndcg@10"] > 1.3 * metrics["popularity"]["ndcg@10"]
    assert "outside" in metrics["guarantee"]
    assert run.result["cost"]["clients"] == 2000


def test_a_second_library_recomputes_epsilon(run):
    accountant, privacy = PRVAccountant(), run.result["privacy"]
    accountant.history = [
        (r["noise_multiplier"], r["sampling_rate"], r["steps"]) for r in privacy["releases"]
    ]
    with np.errstate(divide="ignore"):
        assert accountant.get_epsilon(privacy["delta"]) == pytest.approx(privacy["epsilon"], abs=0.02)


def test_a_seed_repeats_a_run_at_any_worker_count_and_voids_its_privacy():
    alone, pooled = (train(seed=3, workers=workers, dropout=0.1, participation=0.8) for workers in (1, 3))
    assert weights(alone) == weights(pooled)
    assert alone.result["metrics"] == pooled.result["metrics"]
    assert (alone.result["privacy"]["private"], alone.result["privacy"]["noise_source"]) == (False, "seeded")
    assert "NOT PRIVATE" in str(alone)


def test_without_a_seed_nothing_repeats():
    assert weights(train(test="none", aggregation="plain")) != weights(
        train(test="none", aggregation="plain")
    )


def test_training_never_depends_on_test_items(tmp_path):
    table = rows()
    kept, tested = table[table.index % 5 > 0], table[table.index % 5 == 0]
    tested.to_csv(tmp_path / "a.csv", index=False)
    tested.assign(item=["unseen", *tested.item[:0:-1]]).to_csv(tmp_path / "b.csv", index=False)
    runs = [
        train(kept, test=test, seed=0, aggregation="plain")
        for test in (tmp_path / "a.csv", tmp_path / "b.csv")
    ]
    assert (
        weights(runs[0]) == weights(runs[1]) == weights(train(kept, test="none", seed=0, aggregation="plain"))
    )
    assert runs[0].result["metrics"] != runs[1].result["metrics"]


def test_held_out_items_do_not_reach_training():
    table = rows().assign(time=lambda frame: frame.index)
    last = table.groupby("user").cumcount(ascending=False) < table.groupby("user").item.transform("size") // 5
    changed = table.assign(item=table.item.mask(last, "x" + table.item))
    first, second = (train(data, split="time", seed=0, aggregation="plain") for data in (table, changed))
    assert weights(first) == weights(second)
    assert second.result["metrics"]["ndcg@10"] == 0 < first.result["metrics"]["ndcg@10"]


def test_everyone_gets_a_full_list_of_unseen_items(run):
    ids = list(run.catalogue.ids)
    for history in ([], ids[:1], ids[:-10]):
        listed = veilrec.recommend(run, history)
        assert listed["rank"].to_list() == list(range(1, 11))
        assert len(set(listed["item"]) - set(history)) == 10
        assert listed["score"].is_sorted(descending=True)


def test_no_noise_is_never_called_private():
    run = train(epsilon=math.inf, aggregation="plain")
    assert (run.result["privacy"]["epsilon"], run.result["privacy"]["private"]) == ("inf", False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epsilon": 0}, "epsilon cannot be 0"),
        ({"epsilon": math.nan}, "epsilon cannot be nan"),
        ({"epsilom": 1}, "did you mean 'epsilon'"),
        ({"delta": 0.01}, "must be below 0.0014"),
        ({"model": "svd"}, "no model 'svd'"),
        ({"noise_at": "silo"}, "needs --silos"),
        ({"silo_column": "clinic"}, "no attribute 'clinic'"),
        ({"mechanism": "laplace"}, "--noise-at device"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(SettingsError, match=message):
        train(out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_the_smallest_delta_leaves_room_for_what_shares_leak():
    run = train(delta=1e-10, epsilon=16, helpers=3, workers=1)
    assert run.result["choices"]["rounds"] > 1
    assert 0 < sum(charge.leak for charge in run.ledger.charges.values()) < 5e-11


def test_the_catalogue_can_be_held_to_a_public_list(tmp_path):
    table = rows()
    table[["item"]].drop_duplicates().assign(title="x").to_csv(tmp_path / "items.csv", index=False)
    table.loc[len(table)] = [table.user[0], "only mine"]
    settings = {"items": tmp_path / "items.csv", "test": "none", "aggregation": "plain"}
    assert "only mine" in train(table, public_catalogue=True, **settings).catalogue.ids
    assert "only mine" not in train(table, listed_only=True, **settings).catalogue.ids


def test_silos_come_from_a_column():
    groups = set(load(DATA).user_attributes["group"])
    assert train(silo_column="group").result["cost"]["clients"] == len(groups)


def test_movielens_100k_is_far_better_than_popularity(real_data):
    metrics = train(real_data / "ml-100k", seed=0, workers=1, sums="direct").result["metrics"]
    assert metrics["ndcg@10"] > 0.31 and metrics["popularity"]["ndcg@10"] < 0.24
