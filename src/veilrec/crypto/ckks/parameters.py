"""Parameters under which a noisy sum of integer vectors neither overflows nor rounds wrongly."""

import math
from dataclasses import dataclass

from veilrec.errors import SettingsError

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
