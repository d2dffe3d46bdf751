"""The last step of adversarial training, and the lists that come from it."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import polars as pl
import pytest
from memory_sums import direct_sums
from models.gradient_support import split, task
from support import command

import veilrec
from veilrec.client.explanation import reasons
from veilrec.client.ranking import Ranker
from veilrec.errors import RefusedError, SettingsError
from veilrec.evaluation.accuracy import accuracy_of, summarize
from veilrec.evaluation.figures import values
from veilrec.evaluation.private import private_audit
from veilrec.models.gradient.erasure import erased
from veilrec.models.gradient.trainer import train
from veilrec.privacy.users import Users
from veilrec.simulations.audit import exact_figures, prepare
from veilrec.simulations.options import ComparisonOptions

VAE = {"model": "mult-vae", "rank": 8, "rounds": 1}
ADVERSARY = VAE | {"adversary_column": "group", "adversary_groups": ("A", "B")}


def labels():
    return np.array(split().train.user_attributes["group"])


@cache
def plain():
    return train(task(**VAE)).model


def last_step(model, epsilon=np.inf, **sizes):
    job = task(epsilon, **ADVERSARY)
    found = erased(job, model, {name: (labels() == name).sum() for name in "AB"} | sizes, 1.0)
    assert len(job.sums.rounds) == 1
    return found


@cache
def matched():
    return last_step(plain())


def test_each_groups_layer_gives_the_same_mean_and_covariance():
    def gaps(model):
        first, second = (
            model.for_group(place).user_vectors(split().train.matrix[labels() == name])
            for place, name in enumerate("AB")
        )
        return np.linalg.norm([first.mean(0) - second.mean(0)]), np.linalg.norm(
            np.cov(first.T) - np.cov(second.T)
        )

    before = gaps(replace(plain(), groups=("A", "B"), group_layers=[plain().encoder[-1]] * 2))
    assert np.all(np.array(gaps(matched())) < np.array(before) / 20)


def test_too_much_noise_or_too_few_members_leave_the_encoder_blind():
    (matrix, bias), thin = plain().encoder[0], np.append(np.ones(7), 1e-3).astype(np.float32)
    assert last_step(plain(), 1e5).attribute == "group"
    assert last_step(replace(plain(), encoder=[[matrix * thin, bias]]), 1e5).attribute is None
    assert last_step(plain(), 4).attribute is None
    assert last_step(plain(), B=20).attribute is None


def test_lists_and_reasons_come_from_each_users_own_encoder():
    model, histories, own = matched(), split().train.matrix[:90], ("A", "B", "other") * 30
    for ranker in (Ranker(model), Ranker(model, calibrate=0.5)):
        made = ranker.lists(Users.of(histories, {"Group": own}))
        because = reasons(ranker, Users.of(histories, {"Group": own}), made)
        for start, group in enumerate((0, 1, -1)):
            alone = replace(ranker, model=model.for_group(group))
            expected = alone.lists(histories[start::3])
            assert np.array_equal(made.items[start::3], expected.items)
            assert np.array_equal(because[start::3], reasons(alone, Users.of(histories[start::3]), expected))
        assert not np.array_equal(made.items, ranker.lists(histories).items)


def test_every_evaluation_measures_the_lists_that_users_get():
    model, data = matched(), split().train
    given, blind = (
        summarize(model.top(Users.of(data.matrix, own))[0], split().test, len(data.catalogue))["ndcg@10"]
        for own in (data.user_attributes, None)
    )
    _, plan, users = prepare(model, split(), ComparisonOptions())
    private = values(private_audit(direct_sums(users, np.inf), model, plan))
    near = partial(pytest.approx, abs=1e-4)
    assert blind != near(given)
    assert accuracy_of(model, split())["ndcg@10"] == near(given)
    assert exact_figures(model, split())["accuracy"]["ndcg@10"] == near(given)
    assert private["accuracy"]["ndcg@10"] == near(given)


def test_a_stored_run_recommends_by_a_stated_attribute_or_a_user_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ADVERSARY | {"epsilon": np.inf, "sums": "direct", "workers": 1, "seed": 0, "quiet": True}
    run = veilrec.train(split().train, out="run", **options)
    items = list(run.catalogue.ids[:5])
    pl.DataFrame({"user": "ada", "item": items}).write_csv("mine.csv")
    pl.DataFrame({"user": ["ada"], "group": "B"}).write_csv("users.csv")
    expected = veilrec.recommend(run, items, attribute=["group=B"])["score"].to_list()
    assert expected != pytest.approx(veilrec.recommend(run, items)["score"].to_list())
    for option in ("--attribute group=B", "--users users.csv"):
        command(*f"recommend run --history mine.csv --out lists.csv {option}".split())
        assert pl.read_csv("lists.csv")["score"].to_list() == pytest.approx(expected)
    with pytest.raises(SettingsError, match="write NAME=VALUE"):
        veilrec.recommend(run, items, attribute=["B"])


def test_a_layer_that_would_fail_for_one_group_is_refused_by_all():
    fitting, (matrix, bias) = matched().group_layers
    for layers in ([fitting], [fitting, [matrix[1:], bias]]):
        with pytest.raises(RefusedError, match="do not fit"):
            replace(matched(), group_layers=layers)
