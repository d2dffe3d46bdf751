import numpy as np
import pytest
from scipy import stats

from veilrec.crypto.noise import discrete_gaussian, discrete_laplace
from veilrec.crypto.randomness import Randomness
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
    noise = sampler(scale, 100_000, Randomness.seeded(scale))
    assert noise.dtype == np.int64
    assert stats.kstest(noise / scale, LIMITS[sampler]).pvalue > 1e-3
    assert stats.chisquare(np.bincount(noise & 255)).pvalue > 1e-3
    assert len(np.unique(noise)) > 99_000
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.015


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
