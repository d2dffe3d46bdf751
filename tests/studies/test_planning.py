import json
import subprocess
import sys

import pytest
from support import command

import veilrec
from veilrec.errors import SettingsError, VeilrecError
from veilrec.privacy.accounting import Budget, Release, epsilon_of


@pytest.mark.parametrize(
    "settings",
    [{}, {"epsilon": 1, "aggregation": "ckks"}, {"silos": 4, "noise_at": "silo"}, {"model": "mult-vae"}],
    ids=str,
)
def test_a_plan_foretells_a_training(settings):
    planned = veilrec.plan(3000, 400, history_length=32, **settings)
    asked = {"seed": 0, "sums": "direct", "workers": 1, "item_prior": False} | settings
    run = veilrec.train("synthetic", quiet=True, **asked).result
    assert planned["rounds"] == run["cost"]["rounds"]
    assert planned["privacy"]["trust"] == run["privacy"]["trust"]
    assert planned["head"] == pytest.approx(run["choices"]["head"], rel=0.1)
    assert planned["bytes_up_per_client"] == pytest.approx(run["cost"]["bytes_up_per_client"], rel=0.2)
    assert planned["bytes_down_per_client"] == pytest.approx(run["cost"]["bytes_down_per_client"], rel=0.6)
    noises = [
        {(r["name"], r["noise_multiplier"]) for r in own}
        for own in (planned["steps"], run["privacy"]["releases"])
    ]
    assert noises[0] == noises[1]


@pytest.mark.parametrize(("users", "items"), [(50, 5000), (6000, 4000), (10_000_000, 100_000)])
def test_the_planned_rounds_spend_the_whole_budget(users, items):
    planned = veilrec.plan(users, items, epsilon=2)
    releases = [
        Release(name="", noise_multiplier=step["noise_multiplier"], steps=step["rounds"])
        for step in planned["steps"]
    ]
    assert 1.99 < epsilon_of(releases, Budget(2, planned["privacy"]["delta"]).noise_delta) <= 2
    assert planned["privacy"]["delta"] < 1 / users
    assert (planned["head"] is None) == (users == 50)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"users": 0}, "users cannot be 0"),
        ({"users": 10**12}, "less than or equal"),
        ({"users": 3}, "needs reports from 10"),
        ({"silos": 5000}, "cannot fill"),
        ({"epsilom": 1}, "did you mean 'epsilon'"),
        ({"dropout": 0.1}, "takes no account of dropout"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(settings, message):
    with pytest.raises(VeilrecError, match=message):
        veilrec.plan(**{"users": 1000, "items": 100} | settings)


def test_a_cohort_too_large_for_ckks_is_refused():
    with pytest.raises(SettingsError, match="could overflow"):
        veilrec.plan(50_000_000, 1000, aggregation="ckks")


def test_the_command_says_what_is_an_estimate(capsys):
    assert command("plan", "--users", 6000, "--items", 4000, "--epsilon", 1) is None
    text = capsys.readouterr().out
    assert "epsilon 1, delta 1e-05 per user; trust: any one" in text and "are estimates" in text
    assert command("plan", "--users", 6000, "--items", 4000, "--epsilon", "inf", "--json") is None
    assert json.loads(capsys.readouterr().out) == veilrec.plan(6000, 4000, epsilon=float("inf"))


def test_planning_a_network_does_not_load_torch():
    code = "import sys, veilrec; veilrec.plan(6000, 4000, model='mult-vae'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_plan_promises_no_items_where_training_could_give_up():
    """Short histories in a wide catalogue pass the rule for a first round, but not the one for a second."""
    planned = veilrec.plan(22_000, 12_000, history_length=9, trainer="spectral")
    assert planned["head"] is None and "public catalogue" in planned["estimate"]
    assert [step["name"] for step in planned["steps"]][-2:] == ["item pairs", "item counts"]
    assert veilrec.plan(22_000, 12_000, history_length=9, trainer="spectral", rounds=2)["head"] > 100


def test_a_plan_for_short_histories_learns_more_items_from_more_users():
    few, some, many = (
        veilrec.plan(users, 100_000, history_length=10) for users in (2000, 100_000, 1_000_000)
    )
    assert few["head"] is None and some["head"] < many["head"] / 2
    assert many["head"] >= 10_000 and many["bytes_up_per_client"] < 7e6
