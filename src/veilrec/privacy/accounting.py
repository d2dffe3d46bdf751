"""Epsilon from releases, and noise from epsilon.

dp-accounting takes over half a second to import, so it is loaded only by processes that account.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from veilrec.privacy.release import Mechanism, Release

# Delta set aside for what verified shares leak (docs/proofs.md): a share of it, or enough for a long run.
_LEAK_SHARE, _AMPLE_LEAK = 0.01, 5e-8
# Shares of a budget that add up to 1 must not overshoot it through rounding.
_MARGIN = 1 + 1e-6


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    @property
    def noise_delta(self) -> float:
        return self.delta - self.leak_delta

    @property
    def leak_delta(self) -> float:
        return min(self.delta / 2, max(self.delta * _LEAK_SHARE, _AMPLE_LEAK))

    def noise_multiplier(self, share: float, mechanism: Mechanism = "gaussian") -> float:
        """The noise for one release that takes `share` of the budget.

        Gaussian releases compose exactly by adding 1 / multiplier^2; Laplace ones by adding 1 / multiplier.
        """
        if math.isinf(self.epsilon):
            return 0.0
        if mechanism == "laplace":
            return _MARGIN / (self.epsilon * share)
        return _MARGIN * _gaussian_multiplier(self.epsilon, self.noise_delta) / math.sqrt(share)

    def sampled_noise_multiplier(self, share: float, sampling_rate: float, steps: int) -> float:
        """The noise for `steps` Poisson-sampled steps, if Gaussian releases take the rest of the budget."""
        if math.isinf(self.epsilon):
            return 0.0
        unsampled = self.noise_multiplier(share / steps)
        if sampling_rate == 1:
            return unsampled
        rest = [Release(name="", noise_multiplier=self.noise_multiplier(1 - share))] if share < 1 else []

        def excess(multiplier: float) -> float:
            sampled = Release(name="", noise_multiplier=multiplier, sampling_rate=sampling_rate, steps=steps)
            return epsilon_of([*rest, sampled], self.noise_delta) - self.epsilon

        from scipy.optimize import brentq

        high = unsampled
        while excess(high) > 0:
            high *= 2
        low = high / 2
        while excess(low) < 0:
            high, low = low, low / 2
        return 1.002 * brentq(excess, low, high, rtol=1e-3)


def default_delta(users: int) -> float:
    """1e-5, or the next power of ten below 1 / users."""
    return min(1e-5, 10.0 ** -len(str(users)))


def epsilon_of(releases: Iterable[Release], delta: float) -> float:
    """The epsilon of all `releases` together."""
    precision = laplace = 0.0
    sampled: Counter[tuple[float, float]] = Counter()
    for release in releases:
        if release.noise_multiplier == 0:
            return math.inf
        if release.mechanism == "laplace":
            laplace += release.steps / release.noise_multiplier
        elif release.sampling_rate < 1:
            sampled[release.noise_multiplier, release.sampling_rate] += release.steps
        else:
            precision += release.steps / release.noise_multiplier**2
    return laplace + _gaussian_epsilon(precision, tuple(sampled.items()), delta)


@functools.lru_cache(maxsize=256)
def _gaussian_epsilon(
    precision: float, sampled: tuple[tuple[tuple[float, float], int], ...], delta: float
) -> float:
    import dp_accounting

    if not sampled:
        return float(dp_accounting.get_epsilon_gaussian(precision**-0.5, delta)) if precision else 0.0
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    if precision:
        accountant.compose(dp_accounting.GaussianDpEvent(precision**-0.5))
    for (multiplier, rate), steps in sampled:
        step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
        accountant.compose(step, steps)
    return float(accountant.get_epsilon(delta))


@functools.cache
def _gaussian_multiplier(epsilon: float, delta: float) -> float:
    import dp_accounting

    return float(dp_accounting.get_sigma_gaussian(epsilon, delta))
