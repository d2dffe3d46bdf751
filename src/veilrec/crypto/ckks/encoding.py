"""Integers as a plaintext polynomial, under parameters for which a noisy sum is exact.

Each coefficient holds several integers, as digits above the error.
"""

import math
from dataclasses import dataclass

import numpy as np

from veilrec.errors import SettingsError
from veilrec.jit import kernel

TAIL = 9.5  # an error, or Gaussian noise, passes this many deviations with probability under 2^-64
NOISE_ROOM = 2**35
LARGEST_NOISE = int(NOISE_ROOM / TAIL)
"""The largest deviation of the noise that a sum has room for."""

_LARGEST_SUM = 2**53
_MOST_REPORTS = 2**22


@dataclass(frozen=True)
class Parameters:
    """A ciphertext is two polynomials of `degree` coefficients, modulo each of `primes`."""

    degree: int
    primes: tuple[int, ...]
    key_primes: tuple[int, ...]
    """A key has one more, if there are several. Encryption divides by it, and leaves a rounding error."""
    variance: float
    """Bounds that of one ciphertext's error in a coefficient."""

    @property
    def modulus(self) -> int:
        return math.prod(self.primes)


_WIDE = 1152921504606830593
_FOUR = 1125899905351681, 1125899905744897, 1125899906629633, 1125899906826241

# Each is within the 128-bit limits that SEAL checks. The first suits short vectors.
CHOICES = (
    Parameters(4096, (_WIDE,), (_WIDE,), 10.5 * (2 * 4096 + 1)),
    Parameters(8192, _FOUR, (*_FOUR, 163841), (8192 + 2) / 12),
)


def largest_limit(cohort: int) -> int:
    """The largest entry of one report for which a sum of `cohort` reports is exact."""
    if cohort > _MOST_REPORTS:
        raise SettingsError(
            f"a ckks sum of more than {_MOST_REPORTS:,} reports could overflow the message to the key holder;"
            " use --aggregation shares"
        )
    return _LARGEST_SUM // cohort


class Encoding:
    """For sums of `cohort` vectors with entries up to `limit`, and their noise. `digits` is 0 if none fit."""

    def __init__(self, parameters: Parameters, limit: int, cohort: int) -> None:
        self.parameters = parameters
        self.scale = 2 * math.ceil(TAIL * math.sqrt(cohort * parameters.variance))
        self.base = 2 * (cohort * limit + NOISE_ROOM) + 1
        self.digits = 0
        while self.scale * self.base ** (self.digits + 1) <= parameters.modulus:
            self.digits += 1

    def plaintexts(self, size: int) -> int:
        """How many a vector of `size` entries takes."""
        return math.ceil(size / (self.digits * self.parameters.degree))

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Residues by plaintext, prime and coefficient. They are exactly linear in `values`."""
        degree, primes = self.parameters.degree, self.parameters.primes
        digits = np.zeros((self.plaintexts(len(values)), self.digits, degree), np.int64)
        digits.reshape(-1)[: len(values)] = values
        weights = [
            [self.scale * self.base**place % prime for place in range(self.digits)] for prime in primes
        ]
        return _weighted_sums(digits, np.array(weights), np.array(primes))

    def decode(self, residues: np.ndarray) -> np.ndarray:
        """One plaintext's entries, with the error rounded off."""
        modulus = self.parameters.modulus
        units = [modulus // prime * pow(modulus // prime, -1, prime) for prime in self.parameters.primes]
        # Half the range is added, so that no digit is negative.
        offset = self.scale * self.base**self.digits // 2
        numbers = (np.array(units, object) @ residues.astype(object) + offset) % modulus // self.scale
        digits = [numbers // self.base**place % self.base for place in range(self.digits)]
        return np.concatenate(digits).astype(np.int64) - self.base // 2


@kernel
def _weighted_sums(digits: np.ndarray, weights: np.ndarray, primes: np.ndarray) -> np.ndarray:
    """Floats give each quotient to within a few units, so the remainder is right although products wrap."""
    residues = np.zeros((len(digits), len(primes), digits.shape[2]), np.int64)
    for plaintext in range(len(digits)):
        for k, prime in enumerate(primes):
            sums, quotients = residues[plaintext, k], np.zeros(digits.shape[2])
            for place, weight in enumerate(weights[k]):
                row, ratio = digits[plaintext, place], weight / prime
                for j in range(len(row)):
                    sums[j] += weight * row[j]
                    quotients[j] += ratio * row[j]
            for j in range(len(sums)):
                sums[j] = (sums[j] - int(quotients[j]) * prime) % prime
    return residues
