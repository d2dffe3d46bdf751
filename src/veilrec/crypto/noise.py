"""Exact discrete Gaussian and Laplace noise, by rejection. Neither sampler runs in constant time.

A proposal is a sign, a step k drawn with chance 2^-(k + 1), and a uniform integer x within that step. It is
kept with chance 2^k exp(-(x / scale)^power / power - damping), which is at most 1. Floats decide that only
when the outcome is beyond doubt, and arbitrary precision decides the rest.
"""

import decimal
import math
import operator
from dataclasses import dataclass

import numpy as np

from veilrec.crypto.randomness import Randomness, Stream
from veilrec.errors import SettingsError

LARGEST_SCALE = 2**50

_MOST_PROPOSALS = 1 << 14  # at once, so that they stay in cache
_DRAW_BITS = 32
_DOUBT = 2.0**-30  # a draw is short of its real number by under 2^-32, and a float chance errs by under 2^-40


def discrete_gaussian(sigma: int, size: int, randomness: Randomness) -> np.ndarray:
    """Integers x with probability proportional to exp(-x^2 / (2 sigma^2)). Zeros if sigma is 0."""
    return _Density(2, operator.index(sigma)).sample(size, randomness.key())


def discrete_laplace(scale: int, size: int, randomness: Randomness) -> np.ndarray:
    """Integers x with probability proportional to exp(-|x| / scale). Zeros if scale is 0."""
    return _Density(1, operator.index(scale)).sample(size, randomness.key())


@dataclass(frozen=True)
class _Density:
    power: int
    scale: int

    @property
    def width(self) -> int:
        """A step is a power of two, and over ln 2 scales long, which keeps a Laplace chance within 1."""
        return 1 << (7 * self.scale // 10).bit_length()

    @property
    def damping(self) -> float:
        """Keeps a Gaussian chance within 1, as k ln 2 - (k r)^2 / 2 never reaches 1 / (4 r^2)."""
        return (self.scale / self.width) ** 2 / 4 if self.power == 2 else 0.0

    def sample(self, size: int, key: bytes) -> np.ndarray:
        if not 0 <= self.scale <= LARGEST_SCALE:
            raise SettingsError(f"a noise scale of {self.scale:,} is past 2^50; use a larger epsilon")
        unfilled = noise = np.zeros(size, np.int64)
        stream, more_bits = Stream(key, b"proposals"), Stream(key, b"more bits")
        while self.scale and len(unfilled):
            kept = self._propose(min(3 * len(unfilled), _MOST_PROPOSALS), stream, more_bits)[: len(unfilled)]
            unfilled[: len(kept)] = kept
            unfilled = unfilled[len(kept) :]
        return noise

    def _propose(self, count: int, stream: Stream, more_bits: Stream) -> np.ndarray:
        """Those of `count` proposals that are kept."""
        places = stream.words(count)
        coins, draws = stream.words(count).view(np.uint32).reshape(2, count)
        steps = np.bitwise_count(~coins & (coins - 1))  # trailing zeros
        magnitudes = steps.astype(np.int64) * self.width + (places & (self.width - 1))
        exponents = (magnitudes * (1 / self.scale)) ** self.power * (1 / self.power)
        margins = np.exp(steps * math.log(2) - self.damping - exponents) - draws * 2.0**-_DRAW_BITS
        is_kept = margins > 0
        for at in np.flatnonzero((np.abs(margins) <= _DOUBT) | (coins == 0)):
            magnitudes[at], is_kept[at] = self._settle(
                int(places[at]), int(coins[at]), int(draws[at]), more_bits
            )
        is_kept &= (magnitudes > 0) | (places >= 0)  # zero would otherwise come up under both signs
        return np.compress(is_kept, magnitudes * (places >> 63 | 1))

    def _settle(self, place: int, coins: int, draw: int, more_bits: Stream) -> tuple[int, bool]:
        """One proposal's magnitude and whether it is kept, with as many more random bits as that takes."""
        step, bits = 0, _DRAW_BITS
        while not coins:
            step, coins = step + _DRAW_BITS, _draw(more_bits)
        step += (~coins & (coins - 1)).bit_count()
        magnitude = step * self.width + place % self.width
        while True:
            with decimal.localcontext(decimal.Context(prec=bits)):  # in digits, so far finer than the draw
                exponent = (decimal.Decimal(magnitude) / self.scale) ** self.power / self.power
                threshold = (-exponent - decimal.Decimal(self.damping)).exp() * 2 ** (step + bits)
            if not draw - 1 < threshold < draw + 2:
                return magnitude, draw < threshold
            draw, bits = draw << _DRAW_BITS | _draw(more_bits), bits + _DRAW_BITS


def _draw(stream: Stream) -> int:
    return int(stream.words(1)[0]) % 2**_DRAW_BITS
