import math

import numpy as np
import pytest
from privacy_audit import FAULTS
from support import command

import veilrec
from veilrec.simulations.canaries import _refuted_epsilon, lower_bound

DATA = "synthetic:users=1500,items=200,rows=40000"
TRAINERS = [{}, {"trainer": "dp-sgd", "rounds": 3}, {"model": "mult-vae", "rounds": 3}]


def audit(**settings):
    defaults = {"epsilon": 2, "canaries": 600, "sums": "direct", "seed": 0, "workers": 1, "quiet": True}
    return veilrec.privacy_audit(DATA, **defaults | settings)


@pytest.mark.parametrize("trainer", TRAINERS, ids=str)
def test_the_bound_stays_below_the_claim(trainer):
    found = audit(**trainer)
    assert found["epsilon_lower_bound"] < found["claimed"]["epsilon"] < found["best_possible_bound"]


def test_the_audit_finds_real_leakage_through_the_real_protocol():
    assert 0.5 < audit(epsilon=8, sums="protocol")["epsilon_lower_bound"] < 8


@pytest.mark.parametrize("trainer", TRAINERS, ids=str)
@pytest.mark.parametrize("fault", ["noise at a tenth", "clipping off"])
def test_a_broken_run_is_caught(fault, trainer):
    with FAULTS[fault][0]:
        assert audit(defense="none", **trainer)["refuted"]


def test_devices_that_are_seen_once_keep_their_claim_unless_clipping_is_off():
    assert not audit(visits=1)["refuted"]
    with FAULTS["clipping off"][0]:
        assert audit(visits=1, defense="none")["refuted"]


def test_the_command_fails_on_a_refuted_claim():
    with FAULTS["noise at a tenth"][0]:
        error = command("privacy-audit", DATA, "--sums", "direct", "--epsilon", 2, "--workers", 1)
    assert "leaks more" in error


def test_randomized_response_is_bounded_tightly_and_rarely_overshot():
    rng, epsilon, found = np.random.default_rng(0), 1.5, []
    for _ in range(40):
        members = rng.random(1000) < 0.5
        told = members ^ (rng.random(1000) < 1 / (1 + math.exp(epsilon)))
        found.append(lower_bound(told + rng.random(1000) / 2, members, 0, 0.95))
    assert np.mean(np.greater(found, epsilon)) <= 0.05
    assert np.median(found) > 1.2


def test_all_guesses_right_gives_the_closed_form():
    chance = 0.05 ** (1 / 100)
    assert _refuted_epsilon(100, 100, 100, 0, 0.05) == pytest.approx(math.log(chance / (1 - chance)))
