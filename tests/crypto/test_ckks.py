import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from veilrec.crypto.ckks import Ckks, largest_limit, scheme
from veilrec.crypto.ckks.encoding import CHOICES, NOISE_ROOM, Encoding
from veilrec.crypto.ckks.residues import Polynomials
from veilrec.crypto.randomness import Stream
from veilrec.errors import ReportError, SettingsError, StorageError

SIZES = [3000, 40_000]  # one for each choice of parameters
SEED = bytes(32)


class Sum:
    """A key holder's keys, and the seeds of the reports made under them."""

    def __init__(self, size, limit=2**22, cohort=100):
        self.ckks, self.values = Ckks(size, limit, cohort), np.arange(size) - size // 2
        self.secret, self.public = self.ckks.new_keys()
        self.seeds = {}

    def report(self, values):
        seed = os.urandom(32)
        report = self.ckks.encrypt(self.public, values, seed)
        self.seeds[report] = seed
        return report

    def accumulator(self, reports):
        accumulator = self.ckks.accumulator()
        for report in reports:
            accumulator.add(report)
        return accumulator

    def release(self, reports, noise=0, seeds=None):
        seeds = [self.seeds[report] for report in reports] if seeds is None else seeds
        total = self.accumulator(reports).to_bytes()
        return self.ckks.decrypt(self.secret, total, seeds, noise + np.zeros_like(self.values))


@pytest.fixture(scope="module")
def short():
    keys = Sum(SIZES[0])
    return keys, keys.report(keys.values)


def test_the_sizes_here_cover_every_choice():
    assert tuple(Ckks(size, 2**22, 100).parameters for size in SIZES) == CHOICES


@pytest.mark.parametrize("size", [1, 4096, 4097, 40_961])
@pytest.mark.parametrize("cohort", [4, 6040, 1_000_000])
def test_sums_are_exact_and_accumulators_combine(size, cohort):
    keys, rng = Sum(size, cohort=cohort), np.random.default_rng(size)
    vectors = rng.integers(-(2**22), 2**22, (3, size))
    reports = [keys.report(vector) for vector in vectors]
    assert {len(report) for report in reports} == {keys.ckks.report_bytes}
    merged = keys.accumulator(reports[:2])
    merged.merge(keys.accumulator(reports[2:]))
    noise = rng.integers(-NOISE_ROOM, NOISE_ROOM, size)
    released = keys.release([merged.to_bytes()], noise, keys.seeds.values())
    assert np.array_equal(released, vectors.sum(axis=0) + noise)


@given(st.sampled_from(CHOICES), st.integers(1, 2**22), st.integers(0, 53), st.integers(0, 2**32))
def test_the_largest_sums_decode_under_the_largest_errors(parameters, cohort, bits, seed):
    limit = min(2**bits, largest_limit(cohort))
    encoding, rng = Encoding(parameters, limit, cohort), np.random.default_rng(seed)
    if not encoding.digits:
        assert parameters == CHOICES[0]
        return
    values = rng.choice([-1, 0, 1], (encoding.digits, parameters.degree)) * (cohort * limit + NOISE_ROOM)
    errors = rng.choice([-encoding.scale // 2, encoding.scale // 2 - 1], 50)
    decoded = encoding.decode(encoding.encode(values.ravel())[0, :, :50] + errors)
    assert np.array_equal(decoded, values[:, :50].ravel())


@pytest.mark.parametrize("parameters", CHOICES)
def test_errors_add_up_as_the_bound_assumes(parameters):
    """The bound allows for a key with no zeros, where a third are, and for a large error in the key."""
    keys, count, prime = Sum(SIZES[CHOICES.index(parameters)]), 64, parameters.primes[0]
    library, primes = scheme._library(parameters), np.array(parameters.primes)[:, None]
    zeros = library.encrypt_zeros(scheme._encryptor(parameters, keys.public), count)
    (plaintext,) = library.decrypt(
        keys.secret, (zeros.astype(object).sum(1, keepdims=True) % primes).astype(int)
    )
    errors = (plaintext[0] + prime // 2) % prime - prime // 2
    assert errors.var() / count == pytest.approx(parameters.variance * 2 / 3, rel=0.15)


def test_limits_are_checked():
    Ckks(1, largest_limit(6040), 6040)
    for limit, cohort in [(largest_limit(6040) + 1, 6040), (1, 2**22 + 1)]:
        with pytest.raises(SettingsError, match="could overflow"):
            Ckks(1, limit, cohort)


def test_keys_and_ciphertexts_are_fresh_and_the_seed_alone_reads_nothing(short):
    (keys, report), other = short, Sum(SIZES[0])
    assert other.secret != keys.secret and other.public != keys.public
    again = keys.ckks.encrypt(keys.public, keys.values, keys.seeds[report])
    assert (np.frombuffer(again, np.int64) != np.frombuffer(report, np.int64)).all()
    assert np.abs(other.release([report], seeds=[keys.seeds[report]]) - keys.values).min() > 100


def test_ciphertexts_do_not_repeat_after_a_fork():
    script = (
        "import os, numpy; from veilrec.crypto.ckks import Ckks; ckks = Ckks(1, 1, 1);"
        "key = ckks.new_keys()[1]; report = lambda: ckks.encrypt(key, numpy.zeros(1, int), bytes(32));"
        "report(); child = os.fork(); os.write(1, report()[-32:]); child and os.wait()"
    )
    ends = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert len(ends) == 64 and ends[:32] != ends[32:]


@pytest.mark.parametrize("size", SIZES)
def test_the_key_alone_reads_nothing_and_a_repeated_report_gains_nothing(size):
    keys = Sum(size)
    report = keys.report(keys.values)
    for copies, seeds in [(1, []), (3, [keys.seeds[report]])]:
        released = keys.release([report] * copies, seeds=seeds)
        assert stats.kstest(released[:3000] / keys.ckks._encoding.base + 0.5, "uniform").pvalue > 1e-6


@pytest.mark.parametrize("size", SIZES)
def test_a_sum_pushed_to_the_edge_of_its_range_shows_only_its_noisy_value(size):
    keys = Sum(size)
    crafted = keys.report(np.full(size, keys.ckks._encoding.base // 2))
    real = keys.release([crafted, keys.report(keys.values)], noise=7)
    assert np.array_equal(real, keys.release([crafted, keys.report(0 * keys.values)], noise=7 + keys.values))


def test_a_sum_of_zeros_is_a_ciphertext(short):
    keys, _ = short
    assert np.array_equal(keys.release([], noise=keys.values), keys.values)


def test_a_mask_is_uniform_below_each_prime():
    stream, polynomials = Stream(SEED, b""), Polynomials(1, (251, 241), 8)
    masks = np.concatenate([polynomials.uniform(stream)[0] for _ in range(2000)], axis=1)
    assert masks.max(axis=1).tolist() == [250, 240]
    assert min(stats.chisquare(np.bincount(row)).pvalue for row in masks) > 1e-3


@given(st.integers(0, 2**32), st.binary(min_size=1, max_size=40))
def test_a_malformed_report_or_key_is_refused_and_leaves_the_sum_intact(short, position, junk):
    keys, report = short
    accumulator, at = keys.accumulator([report]), position % (len(report) - 40)
    for malformed in (report[:at], report + junk, junk, report[:at] + b"\xff" * 16 + report[at + 16 :]):
        with pytest.raises(ReportError):
            accumulator.add(malformed)
        with pytest.raises(ReportError):
            keys.ckks.decrypt(keys.secret, malformed, [], keys.values)
        with pytest.raises(ReportError):
            keys.ckks.encrypt(malformed, keys.values, SEED)
    assert accumulator.to_bytes() == report


def test_a_failed_temporary_file_is_one_clear_error(short, monkeypatch, tmp_path):
    keys, _ = short
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="TMPDIR"):
        patch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
        keys.report(keys.values)
    whole = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: whole(path)[:-100])
    with pytest.raises(StorageError, match="TMPDIR"):
        keys.report(keys.values)


def test_planning_does_not_import_tenseal():
    script = "import sys, veilrec.crypto.ckks as c; c.Ckks(9, 9, 9); sys.exit('tenseal' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
