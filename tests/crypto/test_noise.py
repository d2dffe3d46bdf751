import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from veilrec.crypto import noise
from veilrec.crypto.noise import discrete_gaussian, discrete_laplace
from veilrec.crypto.randomness import Randomness, Stream
from veilrec.errors import SettingsError

SAMPLERS = [discrete_gaussian, discrete_laplace]
EXPONENTS = {discrete_gaussian: lambda x: x**2 / 2, discrete_laplace: np.abs}
LIMITS = {discrete_gaussian: "norm", discrete_laplace: "laplace"}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("scale", [1, 2, 3, 37, 300])
def test_each_integer_has_its_exact_probability(sampler, scale):
    count, reach = 1_000_000, 40 * scale
    observed = np.bincount(sampler(scale, count, Randomness.seeded(scale)) + reach, minlength=2 * reach + 1)
    weights = np.exp(-EXPONENTS[sampler](np.arange(-reach, reach + 1) / scale))
    expected = count * weights / weights.sum()
    cells = np.cumsum(expected > 10) * (expected > 10)  # the tails share cell 0
    assert stats.chisquare(np.bincount(cells, observed), np.bincount(cells, expected)).pvalue > 1e-3


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("scale", [2**22 + 1, 3 * 2**40, 2**50])
def test_wide_noise_has_the_right_shape_and_random_low_bits(sampler, scale):
    values = sampler(scale, 100_000, Randomness.seeded(scale))
    assert values.dtype == np.int64
    assert stats.kstest(values / scale, LIMITS[sampler]).pvalue > 1e-3
    assert stats.chisquare(np.bincount(values & 255)).pvalue > 1e-3
    assert len(np.unique(values)) > 99_000
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.015


@given(st.sampled_from(SAMPLERS), st.integers(1, 2**50))
def test_no_proposal_has_a_chance_above_one(sampler, scale):
    density, steps = noise._Density(2 - SAMPLERS.index(sampler), scale), np.arange(64)
    assert (steps * np.log(2) <= EXPONENTS[sampler](steps * density.width / scale) + density.damping).all()


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("scale", [1, 300, 2**50])
def test_floats_decide_as_arbitrary_precision_does(sampler, scale, monkeypatch):
    fast = sampler(scale, 300, Randomness.seeded(0))
    monkeypatch.setattr(noise, "_DOUBT", 1.0)
    assert np.array_equal(sampler(scale, 300, Randomness.seeded(0)), fast)


def test_a_draw_too_close_to_call_is_settled_by_further_bits():
    """At scale 1 a Laplace proposal of 1 is kept with chance 2/e. No step is out of reach."""
    density, bits = noise._Density(1, 1), Stream(bytes(32), b"")
    draw, fraction = divmod(2**33 / np.e, 1)
    kept = [density._settle(0, 0b10, int(draw), bits)[1] for _ in range(2000)]
    assert np.mean(kept) == pytest.approx(fraction, abs=0.04)
    assert density._settle(0, 0, 0, bits)[0] >= 32


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_only_seeded_noise_repeats(sampler):
    def twice(source):
        return np.array_equal(sampler(99, 50, source()), sampler(99, 50, source()))

    assert twice(lambda: Randomness.seeded(1))
    assert not twice(Randomness.secure)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_edge_scales(sampler):
    source = Randomness.secure()
    assert sampler(0, 3, source).tolist() == [0, 0, 0]
    assert sampler(5, 0, source).size == 0
    for scale in (-1, 2**50 + 1):
        with pytest.raises(SettingsError):
            sampler(scale, 1, source)
    with pytest.raises(TypeError):
        sampler(0.9, 1, source)  # truncating it would turn the noise off
