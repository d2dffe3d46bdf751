import json
from dataclasses import replace
from unittest import mock

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array, eye_array
from typer.testing import CliRunner

import veilrec
from veilrec.cli import app
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import Split, hold_out
from veilrec.data.synthetic import generate
from veilrec.errors import EXTRAS, DataError, SettingsError, StorageError
from veilrec.evaluation import references
from veilrec.evaluation.references import reference
from veilrec.models.references import linear, neighbours
from veilrec.models.references.methods import METHODS

CENTRAL = [name for name, method in METHODS.items() if method.ladders and not method.follows_order]
SMALL = "synthetic:users=60,items=40"


@pytest.fixture(scope="module")
def split():
    return hold_out(generate(users=500, items=150, rows=8000), DataOptions(), 0)


def require_library(name):
    for module in EXTRAS.get(METHODS[name].extra, ()):
        pytest.importorskip(module)


@pytest.mark.parametrize("name", CENTRAL)
def test_a_central_method_beats_popularity(name, split):
    require_library(name)
    result = reference(name, split)
    assert result["metrics"]["ndcg@10"] > 1.2 * result["metrics"]["popularity"]["ndcg@10"]
    assert result["private"] is False


@pytest.mark.parametrize("name", METHODS)
def test_a_seed_repeats_the_lists_and_they_hold_no_seen_item(name):
    require_library(name)
    data, method = load(SMALL), METHODS[name]
    first, second = (
        method.prepare(data, 3)(**{name: own[0] for name, own in method.ladders.items()}).top(data.matrix)[0]
        for _ in range(2)
    )
    assert np.array_equal(first, second)
    assert not np.take_along_axis(data.matrix.toarray(), first, 1).any()


@pytest.mark.parametrize("name", [name for name in METHODS if name != "decayed-knn"])
def test_two_users_with_nothing_to_validate_on_are_enough(name):
    require_library(name)
    data = generate(users=2, items=30, rows=10)
    assert 0 <= reference(name, hold_out(data, DataOptions(), 0))["metrics"]["ndcg@10"] <= 1


def test_the_setting_does_not_depend_on_the_test_rows(split):
    shuffled = Split(split.train, split.test[::-1])
    assert reference("ease", shuffled)["choices"] == reference("ease", split)["choices"]


def test_a_large_population_is_tuned_on_a_sample_with_its_own_test_rows(split, monkeypatch):
    whole = reference("ease", split)["metrics"]["ndcg@10"]
    monkeypatch.setattr(references, "_MOST_VALIDATED_USERS", 200)
    with mock.patch.object(references, "accuracy_of", wraps=references.accuracy_of) as scored:
        assert reference("ease", split)["metrics"]["ndcg@10"] > 0.95 * whole
    model, sample = scored.call_args.args
    assert 100 < len(sample.train.users) <= 200
    assert references.accuracy_of(model, sample)["ndcg@10"] > 0.5 * whole


@pytest.mark.parametrize("name", ["ease", "slim"])
def test_no_item_predicts_itself(name, split):
    require_library(name)
    model = METHODS[name].prepare(split.train, 0)(15)
    weights = model.score(csr_array(eye_array(len(model.head))))
    assert not weights.diagonal().any()
    assert weights.max() > 0.05


@pytest.mark.parametrize("users", [20, np.inf])
def test_ease_is_ridge_regression_on_the_other_items(split, users):
    data = split.train.keep_users(np.arange(len(split.train.users)) < users)
    model = METHODS["ease"].prepare(data, 0)(40)
    target, others = np.split(data.matrix[:, model.head].toarray(), [1], axis=1)
    ridge = np.linalg.solve(others.T @ others + 40 * np.eye(others.shape[1]), others.T @ target)
    assert model.head_scores(data.matrix)[:, :1] == pytest.approx(others @ ridge, abs=1e-4)


def test_local_only_beats_random_and_reads_nobody_elses_history(split):
    require_library("local-only")
    local, random = (reference(name, split)["metrics"]["ndcg@10"] for name in ("local-only", "random"))
    assert local > 2 * random
    alone = split.train.keep_users(np.arange(len(split.train.users)) == 0)
    lists = [METHODS["local-only"].prepare(data, 0)().top(alone.matrix)[0] for data in (split.train, alone)]
    assert np.array_equal(*lists)


@pytest.mark.parametrize("name", ["ease", "slim"])
def test_a_large_catalogue_is_solved_in_parts_and_says_so(name, split, monkeypatch):
    whole = METHODS[name].prepare(split.train, 0)(60)
    monkeypatch.setattr(linear, "MOST_PAIRED_ITEMS", 10)
    monkeypatch.setattr(neighbours, "_SOLVED_AT_ONCE", 10)
    histories = split.train.matrix
    assert METHODS[name].prepare(split.train, 0)(60).head_scores(histories) == pytest.approx(
        whole.head_scores(histories), abs=5e-3
    )
    monkeypatch.setattr(neighbours, "NEIGHBOURHOOD", 60)
    monkeypatch.setitem(METHODS, name, replace(METHODS[name], most_items=10))
    parts = reference(name, split)
    assert parts["metrics"]["ndcg@10"] > 0.9 * references.accuracy_of(whole, split)["ndcg@10"]
    assert "is approximate" in parts["notes"][0]


def test_slim_is_a_non_negative_elastic_net(split):
    solver = pytest.importorskip("sklearn.linear_model").ElasticNet(
        60 / 500, l1_ratio=0.02, positive=True, fit_intercept=False
    )
    model = METHODS["slim"].prepare(split.train, 0)(60)
    target, others = np.split(split.train.matrix[:, model.head].toarray(), [1], axis=1)
    expected = solver.fit(others, target).predict(others)
    assert model.head_scores(split.train.matrix)[:, 0] == pytest.approx(expected, abs=2e-3)


def test_item_knn_follows_its_formula(split):
    likes = split.train.matrix.toarray()
    shared = likes.T @ (likes / np.sqrt(likes.sum(1, keepdims=True)))
    counts = shared.diagonal().clip(min=1e-9)
    similarity = (shared - np.diag(shared.diagonal())) / np.outer(counts**0.8, counts**0.2)
    fit = METHODS["item-knn"].prepare(split.train, 0)
    assert fit(500, 0.2, 0.5).weights.toarray() == pytest.approx(similarity, abs=1e-5)
    assert fit(5, 0.2, 0.5).weights.sum(1) == pytest.approx(np.sort(similarity)[:, -5:].sum(1), abs=1e-5)
    by_target = fit(5, 0.2, 0.5, by_target=1).weights.sum(0)
    assert by_target == pytest.approx(np.sort(similarity, 0)[-5:].sum(0), abs=1e-5)


def test_decay_finds_the_end_of_a_walk_that_goes_on():
    steps = [(user, (user + step) % 60, step) for user in range(120) for step in range(12)]
    walks = pl.DataFrame(steps, schema=["user", "item", "timestamp"], orient="row")
    last = {"split": "last", "seed": 0}
    found = veilrec.compare(walks, ["item-knn", "decayed-knn"], **last, quiet=True)["references"]
    assert found["decayed-knn"]["choices"]["decay"] < 1
    assert found["decayed-knn"]["metrics"]["ndcg@10"] == 1 > found["item-knn"]["metrics"]["ndcg@10"] + 0.1


def test_a_method_that_cannot_run_is_skipped_unless_it_was_named(monkeypatch):
    monkeypatch.setattr(references, "METHODS", ["popularity", "decayed-knn"])
    timeless = load(SMALL).matrix
    result = veilrec.compare(timeless, quiet=True)
    assert (list(result["references"]), list(result["skipped"])) == (["popularity"], ["decayed-knn"])
    with pytest.raises(DataError, match="needs a time on every row"):
        veilrec.compare(timeless, ["decayed-knn"], quiet=True)


def test_refusals_name_the_fix(split, monkeypatch):
    with pytest.raises(SettingsError, match="choose from random"):
        reference("oracle", split)
    with pytest.raises(DataError, match="no test rows"):
        reference("popularity", Split(split.train, None))
    monkeypatch.setattr("veilrec.errors.find_spec", lambda _: None)
    with pytest.raises(SettingsError, match=r"veilrec\[references\]"):
        reference("als", split)


def test_the_command_says_not_private_and_keeps_an_existing_file(tmp_path):
    out = tmp_path / "references.json"
    arguments = ["compare", SMALL, "--reference", "ease", "--seed", "1", "--out", str(out), "--quiet"]
    shown, stored = CliRunner().invoke(app, arguments).stdout, json.loads(out.read_text())
    assert "NOT PRIVATE" in shown
    assert f"{stored['references']['ease']['metrics']['ndcg@10']:.4f}" in shown
    assert isinstance(CliRunner().invoke(app, arguments).exception, StorageError)
