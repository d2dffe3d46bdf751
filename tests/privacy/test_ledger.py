import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from veilrec.errors import BudgetError, RefusedError, SettingsError, StorageError
from veilrec.privacy.accounting import Budget, Release, default_delta, epsilon_of
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Charge, Ledger
from veilrec.storage import MAX_STORED_BYTES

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


@pytest.mark.parametrize("epsilon", [1e-4, 0.01, 50, 1e3, 1e6, 1e300])
def test_sampled_steps_fit_an_extreme_budget_at_every_stage(epsilon):
    ledger = Ledger(Budget(epsilon, 1e-10))
    multiplier = ledger.budget.sampled_noise_multiplier(0.5, 0.1, 20)
    steps = Charge(release=Release(name="x", noise_multiplier=multiplier, sampling_rate=0.1, steps=10))
    for key, own in enumerate([charge(0.4, ledger.budget), steps, steps, charge(0.1, ledger.budget)]):
        ledger.charge(str(key), own)
    assert 0.9 * min(epsilon, 1e6) < ledger.spent <= epsilon


@pytest.mark.parametrize(("multiplier", "rate", "steps"), [(1.0, 0.1, 80), (5.0, 0.01, 3000)])
def test_sampled_steps_cost_no_less_than_a_second_accountant_says(multiplier, rate, steps):
    from opacus.accountants import PRVAccountant

    other = PRVAccountant()
    other.history = [(multiplier, rate, steps)]
    release = Release(name="x", noise_multiplier=multiplier, sampling_rate=rate, steps=steps)
    # Its figure is an upper bound, up to 0.02 above the truth.
    assert epsilon_of([release], 1e-5) >= other.get_epsilon(1.01e-5) - 0.02


def losses(multiplier, rate=1.0, steps=1):
    """Of the worst pair: a user whose every contribution has the full norm, and nobody."""
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    one = from_gaussian_mechanism(multiplier, sampling_prob=rate, value_discretization_interval=1e-3)
    return one.self_compose(steps) if steps > 1 else one


@pytest.mark.parametrize("first", [0.3, 0.7])
def test_a_server_that_picks_its_rounds_by_what_it_has_seen_stays_within_delta(first):
    """After one plain round it spends the rest in whichever way gives most delta for the loss so far."""
    spread = 1 / charge(first).release.noise_multiplier
    draws, width = np.linspace(-8, 8, 401, retstep=True)
    left = (BUDGET.epsilon - spread * draws - spread**2 / 2)[::-1]
    deltas = []
    for rate, steps in [(1.0, 1), (0.1, 20), (0.01, 10)]:
        multiplier = BUDGET.sampled_noise_multiplier(1 - first, rate, steps)
        ledger = Ledger(BUDGET)
        ledger.charge("a", charge(first))
        rest = Release(name="x", noise_multiplier=multiplier, sampling_rate=rate, steps=steps)
        ledger.charge("b", Charge(release=rest))
        deltas.append(losses(multiplier, rate, steps).get_delta_for_epsilon(left))
    chances = np.exp(-(draws**2) / 2) * width / math.sqrt(2 * math.pi)
    assert 0.98 * BUDGET.delta < np.max(deltas, axis=0) @ chances <= BUDGET.delta


@settings(max_examples=10)
@given(st.floats(0.6, 5), st.floats(0.01, 0.9), st.integers(1, 30), st.floats(0.7, 5))
def test_steps_are_priced_as_a_gaussian_that_is_no_more_private_at_any_epsilon(
    multiplier, rate, steps, after
):
    sampled = Release(name="x", noise_multiplier=multiplier, sampling_rate=rate, steps=steps)
    epsilon = epsilon_of([sampled, Release(name="x", noise_multiplier=after)], BUDGET.noise_delta)
    epsilons = np.linspace(0, 2 * epsilon, 40)
    true = losses(multiplier, rate, steps).compose(losses(after)).get_delta_for_epsilon(epsilons)
    priced = losses(Budget(epsilon, BUDGET.delta).noise_multiplier(1)).get_delta_for_epsilon(epsilons)
    # The library rounds losses up, which the factor allows for.
    assert (true <= 1.0001 * priced + 1e-7 * steps / 1024).all()


@settings(max_examples=10)
@given(st.floats(0.5, 20), st.floats(0.01, 0.99), st.floats(0.05, 0.95), st.permutations("ppsss"))
def test_calibrated_steps_fit_in_any_order_among_plain_rounds(epsilon, rate, share, order):
    ledger = Ledger(Budget(epsilon, 1e-5))
    multiplier = ledger.budget.sampled_noise_multiplier(share, rate, 6)
    steps = Charge(release=Release(name="x", noise_multiplier=multiplier, sampling_rate=rate, steps=2))
    for key, kind in enumerate(order):
        ledger.charge(str(key), steps if kind == "s" else charge((1 - share) / 2, ledger.budget))
    assert len(ledger.charges) == 5 and ledger.spent <= epsilon


def test_a_ledger_that_was_filled_at_a_fixed_schedules_price_opens_and_takes_no_more(tmp_path):
    steps = Charge(release=Release(name="x", noise_multiplier=2.05, sampling_rate=0.1, steps=300))
    Ledger(BUDGET, tmp_path / "ledger.json")._write(BUDGET, {"a": steps})
    ledger = Ledger.open(tmp_path / "ledger.json")
    ledger.charge("a", steps)
    with pytest.raises(BudgetError):
        ledger.charge("b", charge(0.001))


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
def test_a_budget_too_small_for_any_noise_is_refused(mechanism):
    with pytest.raises(SettingsError, match="too small"):
        Budget(1e-12, 1e-10).noise_multiplier(0.5, mechanism)


@given(st.floats(0, 0.1), st.floats(0, 1, exclude_min=True), st.sampled_from(["gaussian", "laplace"]))
def test_hardly_any_noise_is_refused_and_cannot_crash_the_accountant(multiplier, rate, mechanism):
    release = Release(name="x", noise_multiplier=multiplier, sampling_rate=rate, mechanism=mechanism)
    with pytest.raises(BudgetError):
        Ledger(BUDGET).charge("a", Charge(release=release))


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


@pytest.mark.parametrize(
    "content",
    ["", "{", "[]", '{"format": 1}', '{"format": 9, "epsilon": 4}', pytest.param("[" * 9999, id="deep")],
)
def test_a_damaged_ledger_is_never_taken_for_an_empty_one(tmp_path, content):
    (tmp_path / "ledger.json").write_text(content)
    with pytest.raises(StorageError):
        Ledger.open(tmp_path / "ledger.json")


def damaged(content):
    """`content` cut short, with a stretch replaced, or with one bit flipped."""
    places = st.integers(0, len(content) - 1)
    return st.one_of(
        places.map(lambda at: content[:at]),
        st.builds(
            lambda at, gone, new: content[:at] + new + content[at + gone :],
            places,
            st.integers(0, 40),
            st.binary(max_size=4),
        ),
        st.builds(
            lambda at, bit: content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :],
            places,
            st.integers(0, 7),
        ),
    )


def stored_ledger(folder):
    ledger = Ledger.create(BUDGET, folder / "ledger.json")
    for key in "ab":
        ledger.charge(key, charge(0.3, leak=1e-9))
    return ledger, folder / "ledger.json"


def test_a_damaged_ledger_reads_as_it_was_or_not_at_all(tmp_path):
    ledger, path = stored_ledger(tmp_path)

    @settings(max_examples=300)
    @given(damaged(path.read_bytes()))
    def check(content):
        path.write_bytes(content)
        with suppress(StorageError):
            found = Ledger.open(path)
            assert (found.budget, found.charges) == (ledger.budget, ledger.charges)

    check()


@pytest.mark.parametrize(
    "edit",
    [
        lambda fields: fields["charges"].pop("a"),
        lambda fields: fields["charges"]["a"].pop("leak"),
        lambda fields: fields["charges"]["a"]["release"].update(noise_multiplier=99),
        lambda fields: fields["charges"].update(a=fields["charges"].pop("a")),
        lambda fields: fields.update(delta=0.1),
        lambda fields: fields.update(epsilon="inf"),
        lambda fields: fields.pop("checksum"),
    ],
)
def test_an_edited_ledger_is_refused(tmp_path, edit):
    _, path = stored_ledger(tmp_path)
    edit(fields := json.loads(path.read_text()))
    path.write_text(json.dumps(fields))
    with pytest.raises(StorageError, match="checksum"):
        Ledger.open(path)


def test_an_open_ledger_notices_that_an_older_copy_was_put_back(tmp_path):
    ledger, path = stored_ledger(tmp_path)
    older = path.read_bytes()
    ledger.charge("c", charge(0.3))
    path.write_bytes(older)
    with pytest.raises(StorageError, match="lost charges"):
        ledger.charge("d", charge(0.3))


def test_a_damaged_journal_entry_reads_as_it_was_or_not_at_all(tmp_path):
    journal, path = Journal(tmp_path), tmp_path / "a.safetensors"
    journal.put("a", {"total": np.arange(20), "turnout": {"users": 12}})

    @settings(max_examples=300)
    @given(damaged(path.read_bytes()))
    def check(content):
        path.write_bytes(content)
        with suppress(StorageError):
            np.testing.assert_equal(journal.get("a"), {"total": np.arange(20), "turnout": {"users": 12}})

    check()


def test_one_rounds_entry_does_not_pass_for_anothers(tmp_path):
    Journal(tmp_path).put("a", {"total": np.arange(3)})
    (tmp_path / "a.safetensors").rename(tmp_path / "b.safetensors")
    with pytest.raises(StorageError, match="another entry"):
        Journal(tmp_path).get("b")


def test_a_huge_ledger_or_journal_entry_is_refused(tmp_path):
    (_, path), journal = stored_ledger(tmp_path), Journal(tmp_path)
    journal.put("a", {})
    for file, read in (
        (path, lambda: Ledger.open(path)),
        (tmp_path / "a.safetensors", lambda: journal.get("a")),
    ):
        os.truncate(file, MAX_STORED_BYTES + 1)
        with pytest.raises(StorageError, match="over the limit"):
            read()


@given(st.integers(1, 10**9))
def test_default_delta_is_below_one_over_the_users(users):
    assert default_delta(users) * users < 1
    assert (default_delta(users) == 1e-5) == (users < 100_000)


@pytest.mark.parametrize("delta", [1e-3, 1e-5, 1e-12])
@pytest.mark.parametrize("epsilon", [0.001, 0.5, 4, 60, 5000])
def test_gaussian_noise_and_epsilon_are_those_of_a_second_accountant(epsilon, delta):
    import dp_accounting

    budget = Budget(epsilon, delta)
    noise = budget.noise_multiplier(1)
    assert noise == pytest.approx(dp_accounting.get_sigma_gaussian(epsilon, budget.noise_delta), rel=2e-6)
    spent = epsilon_of([Release(name="x", noise_multiplier=noise)], delta)
    assert spent == pytest.approx(dp_accounting.get_epsilon_gaussian(noise, delta), rel=1e-7)
