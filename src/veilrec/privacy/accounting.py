"""Epsilon from releases, and noise from epsilon.

dp-accounting takes over half a second to import, so it is loaded only by processes that account.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from veilrec.errors import SettingsError
from veilrec.privacy.release import Mechanism, Release

# Delta set aside for what verified shares leak (docs/proofs.md): a share of it, or enough for a long run.
_LEAK_SHARE, _AMPLE_LEAK = 0.01, 5e-8
# Shares of a budget that add up to 1 must not overshoot it through rounding.
_MARGIN = 1 + 1e-6
# The library's root finding fails far past this, so a larger budget gets this one's noise.
_LARGEST_EPSILON = 1e6
# Less noise counts as none, and more does not fit in a release.
_LEAST_NOISE, _MOST_NOISE = 1e-6, 1e8
# A privacy loss distribution grows as the noise shrinks. Past these, sampling gets no credit.
_LEAST_SAMPLED_NOISE, _MOST_PRECISION = 0.25, 200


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
        epsilon = min(self.epsilon, _LARGEST_EPSILON)
        if mechanism == "laplace":
            multiplier = _MARGIN / (epsilon * share)
        else:
            multiplier = _MARGIN * _gaussian_multiplier(epsilon, self.noise_delta) / math.sqrt(share)
        if multiplier > _MOST_NOISE:
            raise SettingsError(f"epsilon {self.epsilon:g} is too small to share among the rounds; raise it")
        return multiplier

    def sampled_noise_multiplier(self, share: float, sampling_rate: float, steps: int) -> float:
        """The noise for `steps` Poisson-sampled steps, if Gaussian releases take the rest of the budget."""
        from scipy.optimize import brentq

        enough = self.noise_multiplier(share / steps)
        if enough == 0 or sampling_rate == 1:
            return enough
        rest = (1 - share) / self.noise_multiplier(1) ** 2

        def excess(multiplier: float) -> float:
            sampled = (((multiplier, sampling_rate), steps),)
            return _gaussian_epsilon(rest, sampled, self.noise_delta) - min(self.epsilon, _LARGEST_EPSILON)

        while excess(enough / 2) < 0:
            enough /= 2
        # The root may lie on either side of its estimate.
        return 1.002 * brentq(excess, enough / 2, enough, rtol=1e-3)


def default_delta(users: int) -> float:
    """1e-5, or the next power of ten below 1 / users."""
    return min(1e-5, 10.0 ** -len(str(users)))


def epsilon_of(releases: Iterable[Release], delta: float) -> float:
    """The epsilon of all `releases` together."""
    precision = laplace = 0.0
    sampled: Counter[tuple[float, float]] = Counter()
    for release in releases:
        if release.noise_multiplier < _LEAST_NOISE:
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
    """Of Gaussian releases whose 1 / multiplier^2 add up to `precision`, and of Poisson-sampled steps."""
    import dp_accounting

    whole = precision + sum(steps / multiplier**2 for (multiplier, _), steps in sampled)
    without_credit = float(dp_accounting.get_epsilon_gaussian(whole**-0.5, delta)) if whole else 0.0
    least_noise = min((multiplier for (multiplier, _), _ in sampled), default=0)
    if least_noise < _LEAST_SAMPLED_NOISE or precision > _MOST_PRECISION:
        return without_credit
    # Under Poisson sampling, a user who adds zeros is one who was removed. The accountant rounds losses up.
    accountant = dp_accounting.pld.PLDAccountant(
        dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE, value_discretization_interval=1e-3
    )
    if precision:
        accountant.compose(dp_accounting.GaussianDpEvent(precision**-0.5))
    for (multiplier, rate), steps in sampled:
        step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
        accountant.compose(step, steps)
    # At a tiny epsilon, that rounding costs more than sampling gains.
    return min(without_credit, float(accountant.get_epsilon(delta)))


@functools.cache
def _gaussian_multiplier(epsilon: float, delta: float) -> float:
    import dp_accounting

    return float(dp_accounting.get_sigma_gaussian(epsilon, delta))
