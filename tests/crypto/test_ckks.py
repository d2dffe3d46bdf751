import subprocess
import sys
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilrec.crypto import ckks
from veilrec.crypto.ckks import Ckks, largest_limit
from veilrec.crypto.ckks_parameters import CHOICES
from veilrec.errors import RefusedError, ReportError, SettingsError, StorageError

VALUES = np.arange(-2500, 2500)


@pytest.fixture(scope="module")
def setup():
    scheme = Ckks(len(VALUES), 2**22, 100)
    secret, public = scheme.new_keys()
    return scheme, secret, public, scheme.encrypt(public, VALUES)


def total(scheme, reports):
    accumulator = scheme.accumulator()
    for report in reports:
        accumulator.add(report)
    return accumulator.to_bytes()


def times(scheme, report, factor):
    scaled = scheme.coefficients(report).astype(object) * factor % scheme.parameters.primes[0]
    return ckks._pack(scaled.astype(np.uint64), scheme.parameters.bits).tobytes()


def unrounded(scheme, secret, report):
    library = ckks._library(scheme.parameters, scheme.scale)
    return library.decrypt(secret, scheme.coefficients(report).reshape(-1, 2 * scheme.parameters.degree))


@given(st.sampled_from([1, 4095, 4096, 4097]), st.sampled_from([4, 6040, 100_000]), st.integers(0, 2**32))
def test_sums_are_exact_and_accumulators_combine(size, cohort, seed):
    scheme = Ckks(size, 2**22, cohort)
    secret, public = scheme.new_keys()
    directions = np.random.default_rng(seed).normal(size=(3, size))
    vectors = (directions * 2**22 / np.linalg.norm(directions, axis=1, keepdims=True)).astype(np.int64)
    reports = [scheme.encrypt(public, vector) for vector in vectors]
    assert {len(report) for report in reports} == {scheme.report_bytes}
    combined = total(scheme, [total(scheme, reports[:2]), reports[2]])
    assert np.array_equal(scheme.decrypt(secret, combined), vectors.sum(axis=0))


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("cohort", [1, 1000, 100_000])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sum_in_the_worst_direction_does_not_overflow(choice, cohort, sign):
    """Equal real parts put the whole norm in one coefficient. Two halves stand for the whole cohort."""
    limit = choice.largest_limit(cohort)
    scheme, slots = Ckks(choice.degree, limit, cohort), choice.degree // 2
    secret, public = scheme.new_keys()
    parts = min(cohort, 2)
    values = np.tile([sign * int(cohort * limit / parts / slots**0.5), 0], slots)
    reports = [scheme.encrypt(public, values) for _ in range(parts)]
    assert np.array_equal(scheme.decrypt(secret, total(scheme, reports)), parts * values)


@pytest.mark.parametrize("choice", CHOICES)
def test_the_error_of_equal_reports_is_what_the_bound_assumes(choice):
    """Errors add as independent ones do. Each product in the error has a variance of two squared spreads."""
    cohort, count = 100_000, 1500 if len(choice.primes) > 1 else 100
    scheme = Ckks(choice.degree, choice.largest_limit(cohort), cohort)
    assert scheme.parameters == choice
    secret, public = scheme.new_keys()
    values = np.resize(VALUES, choice.degree)
    reports = (scheme.encrypt(public, values) for _ in range(count))
    error = unrounded(scheme, secret, total(scheme, reports)) - count * values
    spreads = error.std() * (cohort / count) ** 0.5 / (0.48 / 53)
    assert spreads == pytest.approx(2 if len(choice.primes) == 1 else 2**0.5, rel=0.1)


def test_limits_are_checked():
    assert largest_limit(100_000) >= 2**22
    Ckks(1, largest_limit(6040), 6040)
    for size, limit, cohort in [(1, largest_limit(6040) + 1, 6040), (1, 1, 10**12), (0, 1, 1), (1, 1, 0)]:
        with pytest.raises(SettingsError):
            Ckks(size, limit, cohort)


def test_a_report_past_the_cohort_is_refused(setup):
    scheme, _, _, report = setup
    with pytest.raises(RefusedError):
        total(scheme, [report] * 101)


def test_keys_and_reports_are_fresh_and_another_key_reads_nothing(setup):
    scheme, secret, public, report = setup
    other_secret, other_public = scheme.new_keys()
    assert other_secret != secret
    assert other_public != public
    assert (scheme.coefficients(scheme.encrypt(public, VALUES)) != scheme.coefficients(report)).all()
    assert np.abs(scheme.decrypt(other_secret, report) - VALUES).min() > 100


def test_a_report_and_its_negation_sum_to_zero(setup):
    scheme, secret, _, report = setup
    assert total(scheme, []) is None
    negation = times(scheme, report, -1)
    assert not scheme.decrypt(secret, total(scheme, [report, negation])).any()
    assert np.array_equal(scheme.decrypt(secret, total(scheme, [report, negation, report])), VALUES)


@given(st.integers(0, 2**32), st.binary(min_size=1, max_size=40))
def test_a_malformed_report_leaves_the_sum_intact(setup, position, junk):
    scheme, secret, _, report = setup
    accumulator = scheme.accumulator()
    accumulator.add(report)
    at = position % (len(report) - 40)
    for malformed in (report[:at], report + junk, junk, report[:at] + b"\xff" * 16 + report[at + 16 :]):
        with pytest.raises(ReportError):
            accumulator.add(malformed)
        with pytest.raises(ReportError):
            scheme.decrypt(secret, malformed)
    assert accumulator.to_bytes() == report


@given(st.integers(0, 2**32), st.binary(min_size=1, max_size=200))
def test_an_edited_report_is_refused_or_decrypts_without_a_crash(setup, position, junk):
    scheme, secret, _, report = setup
    at = position % (len(report) - len(junk))
    try:
        edited = total(scheme, [report, report[:at] + junk + report[at + len(junk) :]])
    except ReportError:
        return
    assert scheme.decrypt(secret, edited).shape == VALUES.shape


def test_unusable_public_keys_and_values_are_refused(setup):
    scheme, _, public, _ = setup
    for key in (b"", public[:-8], b"\xff" * len(public), bytes(len(public))):
        with pytest.raises(ReportError):
            scheme.encrypt(key, VALUES)
    with pytest.raises(ReportError):
        scheme.encrypt(public, np.full(len(VALUES), 2**62))


def test_a_missing_temporary_folder_is_one_clear_error(setup, monkeypatch, tmp_path):
    scheme, _, public, _ = setup
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(StorageError, match="TMPDIR"):
        scheme.encrypt(public, VALUES)


def test_planning_does_not_import_tenseal():
    script = "import sys, veilrec.crypto.ckks as c; c.Ckks(9, 9, 9); sys.exit('tenseal' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
