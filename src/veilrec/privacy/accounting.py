"""Epsilon from releases, and noise from epsilon. Only sampled steps need SciPy, so it is loaded late."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from veilrec.errors import SettingsError
from veilrec.privacy.options import Mechanism


class Release(BaseModel):
    """`noise_multiplier` is what one honest party adds, over the sensitivity. At 0 there is no noise.

    For `gaussian` it is the standard deviation over the L2 bound; for `laplace`, the scale over the L1 bound.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Annotated[str, Field(max_length=80)]
    noise_multiplier: Annotated[float, Field(ge=0, le=1e8)]
    sampling_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    steps: Annotated[PositiveInt, Field(le=1_000_000)] = 1
    mechanism: Mechanism = "gaussian"


# Delta for what verified shares leak (docs/reference/proofs.md): a share of it, or enough for a long run.
# Silos' reports are never verified, and their sampled steps use that share instead.
_LEAK_SHARE, _AMPLE_LEAK = 0.01, 5e-8
# Shares of a budget that add up to 1 must not overshoot it through rounding.
_MARGIN = 1 + 1e-6
# The library's root finding fails far past this, so a larger budget gets this one's noise.
_LARGEST_EPSILON = 1e6
# Less noise counts as none, and more does not fit in a release.
_LEAST_NOISE, _MOST_NOISE = 1e-6, 1e8
# With less noise, sampling gets no credit.
_LEAST_SAMPLED_NOISE = 0.25
# A step's price is worked out at this many precisions in each doubling, up to a largest one.
_LEVELS, _LAST_LEVEL = 4, 64.0
# The first block of sampled steps. Each later one ends four times as late.
_FIRST_BLOCK = 512
# The quadrature's error is far below this.
_PRICE_MARGIN = 1.001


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
        """The noise for `steps` Poisson-sampled steps, if Gaussian releases take the rest of the budget.

        It is priced with the steps last, which is the dearest order.
        """
        from scipy.optimize import brentq

        enough = self.noise_multiplier(share / steps)
        if enough == 0 or sampling_rate == 1:
            return enough
        allowed = share / self.noise_multiplier(1) ** 2

        def excess(multiplier: float) -> float:
            return _before_steps(0.0, multiplier, sampling_rate, range(steps), self.noise_delta) - allowed

        if excess(enough) >= 0:
            return enough
        while excess(enough / 2) < 0:
            enough /= 2
        # The root may lie on either side of its estimate, and the price moves in small jumps.
        multiplier = 1.002 * brentq(excess, enough / 2, enough, rtol=1e-3)
        while excess(multiplier) > 0:
            multiplier *= 1.002
        return multiplier


def default_delta(users: int) -> float:
    """1e-5, or the next power of ten below 1 / users."""
    return min(1e-5, 10.0 ** -len(str(users)))


def epsilon_of(releases: Iterable[Release], delta: float) -> float:
    """The epsilon of all `releases`, in order, even if each was chosen after seeing those before it.

    They are priced as one Gaussian release, from the last to the first (docs/reference/proofs.md).
    Sampled steps add at most a hundredth to `delta`.
    """
    releases = list(releases)
    if any(release.noise_multiplier < _LEAST_NOISE for release in releases):
        return math.inf
    precision = laplace = 0.0
    sampled = sum(release.steps for release in releases if release.sampling_rate < 1)
    for release in reversed(releases):
        multiplier, rate = release.noise_multiplier, release.sampling_rate
        if release.mechanism == "laplace":
            laplace += release.steps / multiplier
        elif rate < 1:
            steps = range(sampled - release.steps, sampled)
            precision, sampled = _before_steps(precision, multiplier, rate, steps, delta), steps.start
        else:
            precision += release.steps / multiplier**2
    return laplace + _gaussian_epsilon(precision, delta)


def _before_steps(precision: float, multiplier: float, rate: float, steps: range, delta: float) -> float:
    """The precision, or 1 / multiplier^2, that pays for these sampled steps and leaves `precision`.

    `steps` are their places among all sampled steps. A step's place fixes its part of the spare delta.
    """
    if multiplier < _LEAST_SAMPLED_NOISE:
        return precision + len(steps) / multiplier**2
    while steps:
        block = ((steps[-1] // _FIRST_BLOCK).bit_length() + 1) // 2
        end = _FIRST_BLOCK * 4**block
        slack = delta * _LEAK_SHARE / ((block + 1) * (block + 2) * end)
        # More precision left only lowers a price, so one price serves until the next level or block.
        level = 2 ** (math.floor(_LEVELS * math.log2(precision)) / _LEVELS) if precision else 0.0
        price = _step_price(multiplier, rate, min(level, _LAST_LEVEL), slack)
        to_next_level = math.ceil((level * 2 ** (1 / _LEVELS) - precision) / price)
        count = min(max(1, to_next_level), len(steps), steps.stop - (end // 4 if block else 0))
        precision, steps = precision + count * price, steps[:-count]
    return precision


@functools.lru_cache(maxsize=4096)
def _step_price(multiplier: float, rate: float, left: float, slack: float) -> float:
    """One sampled step and then a Gaussian release of precision `left` are as private as a Gaussian release
    of `left` plus this, at every epsilon and within `slack` of delta.
    """
    from scipy.optimize import brentq
    from scipy.special import ndtr, ndtri

    # The step's outcome in deviations of its noise, and the outcome's chance without the user and with.
    outcomes, width = np.linspace(-10, 10 + 1 / multiplier, 601, retstep=True)
    losses = np.log1p(rate * np.expm1(outcomes / multiplier - 0.5 / multiplier**2))
    absent = np.exp(-(outcomes**2) / 2) * width / math.sqrt(2 * math.pi)
    present = absent * np.exp(losses)
    # The sums below stand for integrals, so the Gaussian must be wider than a gap between two losses.
    spread = max(math.sqrt(left), 1.5 * np.diff(losses).max())

    def separation(true: np.ndarray, other: np.ndarray, loss: np.ndarray) -> float:
        """That of the Gaussian whose trade-off curve lies beyond every threshold test of the two worlds."""

        def passes(chances: np.ndarray, epsilons: np.ndarray | float, side: int) -> np.ndarray:
            return ndtr(np.add.outer(-epsilons, loss) / spread + side * spread / 2) @ chances

        beyond = loss.max() + spread * (spread + 10)
        last = brentq(lambda epsilon: passes(true, epsilon, 1) - 1.01 * slack, 0, beyond, xtol=beyond * 1e-9)
        epsilons = np.linspace(0, last, 32)
        for _ in range(2):
            needed = ndtri(passes(true, epsilons, 1) - slack) - ndtri(passes(other, epsilons, -1))
            worst = int(needed.argmax())
            epsilons = np.linspace(epsilons[max(0, worst - 1)], epsilons[min(31, worst + 1)], 32)
        return float(needed.max())

    whole = max(spread, separation(present, absent, losses), separation(absent, present, -losses)) ** 2
    # No step is taken for cheaper than its variance alone would make it, nor for dearer than with no sample.
    return min(max(_PRICE_MARGIN * (whole - left), (rate / multiplier) ** 2, 1e-30), multiplier**-2)


@functools.lru_cache(maxsize=256)
def _gaussian_epsilon(precision: float, delta: float) -> float:
    if not precision or _gaussian_delta(0, math.sqrt(precision)) <= delta:
        return 0.0
    return _least(lambda epsilon: _gaussian_delta(epsilon, math.sqrt(precision)) <= delta)


@functools.cache
def _gaussian_multiplier(epsilon: float, delta: float) -> float:
    return _least(lambda multiplier: _gaussian_delta(epsilon, 1 / multiplier) <= delta)


def _gaussian_delta(epsilon: float, separation: float) -> float:
    """Balle and Wang (2018), theorem 8. A library for it would take a fifth of a device's memory."""
    near, far = ((epsilon / separation + side * separation / 2) / math.sqrt(2) for side in (-1, 1))
    # exp(epsilon) erfc(far) is exp(-near^2) times this. Past 25, where erfc vanishes, it is a lower bound.
    scaled = (
        math.exp(far**2) * math.erfc(far)
        if far < 25
        else 2 / math.sqrt(math.pi) / (far + math.sqrt(far**2 + 2))
    )
    return (math.erfc(near) - math.exp(-(near**2)) * scaled) / 2


def _least(suffices: Callable[[float], bool]) -> float:
    """The least positive number that suffices, erring upwards."""
    low, high = 1e-30, 1e30
    for _ in range(64):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
