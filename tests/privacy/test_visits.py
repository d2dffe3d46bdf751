"""A client pays for the rounds that it reports in, and for no others."""

import contextlib
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import random_users, simulation, sketch, with_sums

import veilrec
from veilrec.errors import BudgetError, RefusedError
from veilrec.privacy.accounting import Budget, Release, epsilon_of
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Charge, Ledger
from veilrec.privacy.participation import pack, unpack
from veilrec.privacy.private_sum import PrivateSum, Turnout
from veilrec.privacy.rounds import ProtocolTerms

BUDGET = Budget(4, 1e-5)
quick = settings(max_examples=40, deadline=None, derandomize=True)


def charge(share):
    return Charge(release=Release(name="test", noise_multiplier=BUDGET.noise_multiplier(share)))


class Recorder:
    """Devices that all report zeros. With `instead`, those take every round's places."""

    def __init__(self, clients, instead=None):
        self.sizes, self.rounds, self.instead = np.ones(clients, int), [], instead

    def collect(self, round_, query, cohort):
        self.rounds.append((round_.release, cohort.tolist()))
        reporters = self.instead and pack(self.instead)
        return np.zeros(round_.shape.size, int), Turnout(len(cohort), users=len(cohort), reporters=reporters)

    def sums(self, ledger, visits, **options):
        protocol = ProtocolTerms(aggregation="plain", min_cohort=2)
        return PrivateSum(self, protocol, ledger, visits=visits, **options)

    def epsilon(self, client):
        return epsilon_of([release for release, asked in self.rounds if client in asked], BUDGET.noise_delta)


@quick
@given(st.sets(st.integers(0, 2**63 - 1)))
def test_a_cohort_survives_packing(clients):
    assert unpack(pack(clients)).tolist() == sorted(clients)


@quick
@given(
    st.lists(st.tuples(st.sampled_from([0.25, 0.5, 1]), st.none() | st.sets(st.integers(0, 4))), max_size=9)
)
def test_a_ledger_is_each_clients_own_filter(rounds):
    ledger, spent = Ledger(BUDGET), np.zeros(6)
    for index, (share, clients) in enumerate(rounds):
        paying = list(range(6) if clients is None else clients)
        assert ledger.able(range(6), charge(share)).tolist() == (spent + share <= 1).tolist()
        fits = (spent[paying] + share <= 1).all()
        with contextlib.nullcontext() if fits else pytest.raises(BudgetError):
            ledger.charge(str(index), charge(share) if clients is None else charge(share).by(clients))
            spent[paying] += share
        most = [charge(spent.max()).release] if spent.any() else []
        assert ledger.spent == pytest.approx(epsilon_of(most, BUDGET.noise_delta))


def test_a_stored_round_can_gain_clients_and_never_loses_one(tmp_path):
    ledger = Ledger.create(BUDGET, tmp_path / "ledger.json")
    for clients in [], [3], [5], []:
        ledger.charge("a", charge(1).by(clients))
    assert Ledger.open(tmp_path / "ledger.json").able([3, 4, 5], charge(0.1)).tolist() == [False, True, False]
    with pytest.raises(RefusedError, match="other settings"):
        ledger.charge("a", charge(0.5).by([4]))


@quick
@given(st.integers(1, 5), st.lists(st.floats(0.05, 1), min_size=1, max_size=8))
def test_no_plan_takes_a_device_past_its_visits_or_its_budget(visits, parts):
    devices, ledger = Recorder(200), Ledger(BUDGET)
    sums = devices.sums(ledger, visits)
    with contextlib.suppress(RefusedError):
        for part in parts:
            sums(sketch(4), part / sum(parts))
    assert max(Counter(client for _, asked in devices.rounds for client in asked).values()) <= visits
    assert ledger.spent == pytest.approx(max(map(devices.epsilon, range(200))))
    assert ledger.spent <= 4


def test_a_device_that_is_seen_once_spends_its_whole_budget():
    devices = Recorder(200)
    sums = devices.sums(Ledger(BUDGET), 1)
    for share in 0.2, 0.8:
        assert sums.noise_std(share) == pytest.approx(sums(sketch(4), share).noise_std)
    assert [len(asked) for _, asked in devices.rounds] == [40, 160]
    assert [devices.epsilon(client) for client in range(200)] == pytest.approx([4] * 200, abs=1e-4)


def test_a_job_with_too_few_devices_is_refused_before_it_spends():
    with pytest.raises(RefusedError, match="needs 12 reports"):
        Recorder(11).sums(Ledger(BUDGET), 1)


def test_a_sum_whose_reporters_cannot_pay_is_not_kept():
    journal = Journal()
    sums = Recorder(200, instead=[900, 901]).sums(Ledger(BUDGET), 1, journal=journal)
    sums(sketch(4), 0.5)
    with pytest.raises(BudgetError):
        sums(sketch(4), 0.5)
    assert journal.get("0-1") is None


def test_a_resumed_job_asks_those_who_were_still_to_come():
    whole, resumed, ledger, journal = Recorder(50), Recorder(50), Ledger(BUDGET), Journal()
    for devices, own, kept, rounds in (
        (whole, Ledger(BUDGET), None, 3),
        *((resumed, ledger, journal, n) for n in (2, 3)),
    ):
        sums = devices.sums(own, 1, journal=kept)
        for _ in range(rounds):
            sums(sketch(4), 1 / 3)
    assert resumed.rounds == whole.rounds


def test_the_parts_of_the_population_stand_for_the_whole():
    def work(sums):
        return [sums(sketch(), 0.5) for _ in range(2)]

    whole, *halves = (
        noisy
        for visits in (None, 1)
        for noisy in with_sums(simulation(random_users(), epsilon=math.inf), work, visits=visits)[
            not visits :
        ]
    )
    assert sum(half.parts[1] for half in halves) / 2 == pytest.approx(whole.parts[1])
    assert [(half.users, half.turnout.accepted) for half in halves] == [(24, 12)] * 2


def test_a_helper_refuses_a_second_whole_budget_from_the_same_devices():
    federation = simulation(random_users())
    with_sums(federation, lambda sums: [sums(sketch(), 0.5) for _ in range(2)], visits=1)
    with pytest.raises(BudgetError):
        with_sums(federation, lambda sums: sums(sketch(), 0.1), visits=1, task="b")


@pytest.mark.parametrize("trainer", ["blend", "blend-sgd"])
def test_training_and_its_plan_ask_each_device_once(trainer):
    options = {"visits": 1, "trainer": trainer, "rounds": 2}
    run = veilrec.train("synthetic:users=300,items=40", quiet=True, workers=1, sums="direct", **options)
    asked = np.concatenate([unpack(own.clients) for own in run.ledger.charges.values()])
    assert 270 < len(asked) == len(set(asked))
    (release,) = run.result["privacy"]["releases"]
    assert release["noise_multiplier"] == pytest.approx(BUDGET.noise_multiplier(1))
    assert f"{len(asked)} reports counted, of {len(asked)} asked for" in str(run)
    steps = veilrec.plan(users=300, items=40, **options)["steps"]
    assert 270 < sum(step["clients"] * step["rounds"] for step in steps) <= 300
