import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilrec.errors import BudgetError, RefusedError, StorageError
from veilrec.privacy.accounting import Budget, default_delta, epsilon_of
from veilrec.privacy.ledger import Charge, Ledger
from veilrec.privacy.release import Release

BUDGET = Budget(4, 1e-5)


def charge(share, budget=BUDGET, leak=0.0):
    return Charge(release=Release(name="x", noise_multiplier=budget.noise_multiplier(share)), leak=leak)


@given(st.floats(0.05, 50), st.lists(st.floats(0.01, 1), min_size=1, max_size=8))
def test_shares_that_add_up_to_one_spend_the_budget_and_no_more(epsilon, weights):
    ledger = Ledger(Budget(epsilon, 1e-6))
    for index, weight in enumerate(weights):
        ledger.charge(str(index), charge(weight / sum(weights), ledger.budget))
    assert 0.999 * epsilon < ledger.spent <= epsilon
    with pytest.raises(BudgetError):
        ledger.charge("extra", charge(0.001, ledger.budget))


def test_a_known_epsilon():
    assert epsilon_of([Release(name="x", noise_multiplier=1.0)], 1e-5) == pytest.approx(4.3772, abs=1e-3)


def test_sampled_steps_fill_what_gaussian_releases_leave():
    multiplier = BUDGET.sampled_noise_multiplier(0.6, 0.1, 50)
    steps = Release(name="x", noise_multiplier=multiplier, sampling_rate=0.1, steps=50)
    assert 3.95 < epsilon_of([charge(0.4).release, steps], BUDGET.noise_delta) <= 4


def test_spending_survives_a_restart_and_a_refusal_is_not_charged(tmp_path):
    path = tmp_path / "ledger.json"
    Ledger.create(BUDGET, path).charge("a", charge(0.7))
    with pytest.raises(BudgetError):
        Ledger.open(path).charge("b", charge(0.4))
    Ledger.open(path).charge("c", charge(0.3))
    assert list(Ledger.open(path).charges) == ["a", "c"]
    with pytest.raises(StorageError, match="never reset"):
        Ledger.create(BUDGET, path)


def test_a_round_is_paid_for_once_and_cannot_change_its_terms():
    ledger = Ledger(BUDGET)
    ledger.charge("a", charge(1))
    ledger.charge("a", charge(1))
    assert len(ledger.releases) == 1
    with pytest.raises(RefusedError, match="other settings"):
        ledger.charge("a", charge(0.5))


def test_ledgers_on_one_file_cannot_overspend_together(tmp_path):
    path = tmp_path / "ledger.json"
    Ledger.create(BUDGET, path)
    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(Ledger.open(path).charge, str(key), charge(0.3)) for key in range(8)]
    assert sum(attempt.exception() is None for attempt in tries) == len(Ledger.open(path).charges) == 3


def test_no_noise_needs_an_infinite_budget():
    noiseless = Charge(release=Release(name="x", noise_multiplier=0))
    with pytest.raises(BudgetError):
        Ledger(BUDGET).charge("a", noiseless)
    ledger = Ledger(Budget(math.inf, 1e-5))
    ledger.charge("a", noiseless)
    assert ledger.spent == math.inf


def test_what_shares_leak_counts_against_delta():
    with pytest.raises(BudgetError, match="delta"):
        Ledger(BUDGET).charge("a", charge(0.1, leak=2e-7))


@pytest.mark.parametrize("content", ["", "{", "[]", '{"format": 1}', '{"format": 9, "epsilon": 4}'])
def test_a_damaged_ledger_is_never_taken_for_an_empty_one(tmp_path, content):
    (tmp_path / "ledger.json").write_text(content)
    with pytest.raises(StorageError):
        Ledger.open(tmp_path / "ledger.json")


@given(st.integers(1, 10**9))
def test_default_delta_is_below_one_over_the_users(users):
    assert default_delta(users) * users < 1
    assert (default_delta(users) == 1e-5) == (users < 100_000)
