"""Exact discrete Gaussian and Laplace noise, in integer arithmetic. Neither sampler runs in constant time.

The Gaussian is Karney's algorithm D ("Sampling exactly from the normal distribution"). The Laplace and the
exp(-x) coin follow Canonne, Kamath and Steinke ("The discrete Gaussian for differential privacy").
The kernels read random bytes from `pool` at position `at`, and return their result with the new position.
"""

import operator

import numpy as np
from numba import njit

from veilrec.crypto.randomness import Randomness, Stream
from veilrec.errors import SettingsError

LARGEST_SCALE = 2**50
_POOL_BYTES = 1 << 16


def discrete_gaussian(sigma: int, size: int, randomness: Randomness) -> np.ndarray:
    """Integers x with probability proportional to exp(-x^2 / (2 sigma^2)). Zeros if sigma is 0."""
    return _sample(True, sigma, size, randomness)


def discrete_laplace(scale: int, size: int, randomness: Randomness) -> np.ndarray:
    """Integers x with probability proportional to exp(-|x| / scale). Zeros if scale is 0."""
    return _sample(False, scale, size, randomness)


def _sample(gaussian: bool, scale: int, size: int, randomness: Randomness) -> np.ndarray:
    scale = operator.index(scale)
    if not 0 <= scale <= LARGEST_SCALE:
        raise SettingsError(f"A noise scale of {scale} is outside 0 to 2^50. Use a larger epsilon.")
    noise = np.zeros(size, np.int64)
    stream = Stream(randomness.key(), b"noise")
    pool = np.empty(_POOL_BYTES, np.uint8)
    unfilled, used = noise.reshape(-1), _POOL_BYTES
    while scale and len(unfilled):
        # An unfinished sample starts again on the same bytes: dropping them would favour short draws.
        pool[: _POOL_BYTES - used] = pool[used:]
        stream.fill(pool[_POOL_BYTES - used :])
        filled, used = _fill(unfilled, gaussian, scale, (scale - 1).bit_length(), pool)
        unfilled = unfilled[filled:]
    return noise


@njit(cache=True)
def _fill(noise: np.ndarray, gaussian: bool, scale: int, bits: int, pool: np.ndarray) -> tuple[int, int]:
    """Sample until `noise` is full or the pool runs out. Returns the samples made and the bytes they used."""
    filled = used = 0
    while filled < len(noise):
        draw, at = _signed_offset(bits, pool, used)
        negative, offset = draw & 1, draw >> 1
        steps = -1
        if offset < scale:
            if gaussian:
                steps, at = _gaussian_steps(offset, scale, pool, at)
            else:
                steps, at = _laplace_steps(offset, scale, pool, at)
        if at > _POOL_BYTES:
            break
        used = at
        magnitude = steps * scale + offset
        if steps >= 0 and magnitude >= negative:  # zero would otherwise come up under both signs
            noise[filled] = magnitude * (1 - 2 * negative)
            filled += 1
    return filled, used


@njit(cache=True)
def _gaussian_steps(offset: int, sigma: int, pool: np.ndarray, at: int) -> tuple[int, int]:
    """k with probability proportional to exp(-(k + x)^2 / 2), where x = offset / sigma, or -1 to reject."""
    steps, at = _run_length(2, pool, at)
    kept, at = _exp_coin(offset, sigma, True, pool, at)
    # exp(-k/2) exp(-x^2/2) so far; what remains is exp(-k(k-1)/2) exp(-kx).
    for _ in range(steps * (steps - 1) // 2):
        if kept:
            kept, at = _exp_coin(1, 1, False, pool, at)
    for _ in range(steps):
        if kept:
            kept, at = _exp_coin(offset, sigma, False, pool, at)
    return (steps if kept else -1), at


@njit(cache=True)
def _laplace_steps(offset: int, scale: int, pool: np.ndarray, at: int) -> tuple[int, int]:
    """k with probability proportional to exp(-(k + offset / scale)), or -1 to reject."""
    kept, at = _exp_coin(offset, scale, False, pool, at)
    return _run_length(1, pool, at) if kept else (-1, at)


@njit(cache=True)
def _run_length(divisor: int, pool: np.ndarray, at: int) -> tuple[int, int]:
    """k with probability proportional to exp(-k / divisor)."""
    length = 0
    while True:
        heads, at = _exp_coin(1, divisor, False, pool, at)
        if not heads:
            return length, at
        length += 1


@njit(cache=True)
def _exp_coin(top: int, bottom: int, half_square: bool, pool: np.ndarray, at: int) -> tuple[bool, int]:
    """True with probability exp(-g), where g is x = top / bottom <= 1, or x^2 / 2 if `half_square`."""
    term = 1
    while True:
        heads, at = _coin(top, bottom, pool, at)
        if half_square:
            again, at = _coin(top, 2 * bottom, pool, at)
            heads &= again
        again, at = _coin(1, term, pool, at)
        if not heads & again:  # the series goes on with probability g / term
            return term % 2 == 1, at
        term += 1


@njit(cache=True)
def _coin(top: int, bottom: int, pool: np.ndarray, at: int) -> tuple[bool, int]:
    """True with probability top / bottom: compares a uniform real with it, one byte at a time."""
    while True:
        top = (top << 8) - _byte(pool, at) * bottom
        at += 1
        if np.uint64(top - 1) >= np.uint64(bottom - 1):  # top <= 0 or top >= bottom, in one branch
            return top > 0, at


@njit(cache=True)
def _signed_offset(bits: int, pool: np.ndarray, at: int) -> tuple[int, int]:
    """`bits` + 1 uniform bits."""
    count, draw = bits // 8 + 1, 0
    for index in range(count):
        draw = draw << 8 | _byte(pool, at + index)
    return draw & ((2 << bits) - 1), at + count


@njit(cache=True)
def _byte(pool: np.ndarray, at: int) -> int:
    """Reading wraps around, and `_fill` redoes any attempt that went past the end."""
    return np.int64(pool[at & (_POOL_BYTES - 1)]).item()
