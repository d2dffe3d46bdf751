"""Direct sums against the protocols that they stand for."""

import numpy as np
import pytest
from support import Pairs, one_sum, random_users, simulation, sketch, with_sums

import veilrec
from veilrec.simulations.attacks.base import Attack
from veilrec.simulations.attacks.running import infiltrate

USERS = random_users(40)


@pytest.mark.parametrize("query", [sketch(cap=0.5), Pairs(90, 0.5)], ids=["terms", "square"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"helpers": 2, "dropout": 0.3},
        {"aggregation": "plain"},
        {"aggregation": "ckks"},
        {"silos": 3},
        {"silos": 3, "noise_at": "silo"},
        {"noise_at": "device", "mechanism": "laplace"},
    ],
    ids=str,
)
def test_a_seeded_direct_sum_is_the_protocols_to_the_bit(query, settings):
    real, direct = (one_sum(USERS, query, seed=5, sums=sums, **settings) for sums in ("protocol", "direct"))
    assert (direct.turnout, direct.noise_std) == (real.turnout, real.noise_std)
    for ours, theirs in zip(direct.parts, real.parts, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_device_noise_drawn_once_has_the_spread_of_everyone_who_reported():
    query, shared = sketch(rank=40), {"seed": 1, "dropout": 0.5, "noise_at": "device"}
    exact = one_sum(USERS, query, epsilon=np.inf, **shared)
    real, direct = (one_sum(USERS, query, sums=sums, **shared) for sums in ("protocol", "direct"))
    assert direct.turnout == real.turnout and real.turnout.accepted < 30
    for noisy in (real, direct):
        assert np.std(noisy.parts[0] - exact.parts[0]) == pytest.approx(real.noise_std, rel=0.04)


class Doubling(Attack):
    def forge(self, round_, query, honest, rng):
        return type(honest)(honest.bounds, [2 * left for left in honest.lefts], honest.rights)


@pytest.mark.parametrize(("defense", "rejected"), [("default", 4), ("none", 0)])
def test_direct_sums_reject_the_reports_that_the_protocol_does(defense, rejected):
    def attacked(sums):
        federation = simulation(USERS, seed=2, sums=sums, defense=defense)
        attack = Doubling("push", 0, 0.1, 5, np.ones(90), USERS.histories)
        infiltrate(federation, attack)
        return with_sums(federation, lambda ask: ask(sketch(), 1.0))

    real, direct = attacked("protocol"), attacked("direct")
    assert direct.turnout == real.turnout and real.turnout.rejected == rejected
    np.testing.assert_array_equal(direct.parts[0], real.parts[0])


def test_a_whole_training_agrees_and_says_that_its_sums_were_direct():
    real, direct = (
        veilrec.train(
            "synthetic:users=220,items=40,rows=2600", epsilon=16, seed=0, sums=sums, workers=1, quiet=True
        )
        for sums in ("protocol", "direct")
    )
    assert len(real.model.head)
    np.testing.assert_equal(direct.model.state(), real.model.state())
    assert direct.result["privacy"] == real.result["privacy"]
    assert direct.result["cost"] | {"seconds": 0} == real.result["cost"] | {"seconds": 0}
    assert "directly" in str(direct) and "directly" not in str(real)
