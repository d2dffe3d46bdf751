"""CKKS parameters under which a sum of integer vectors neither overflows nor rounds wrongly.

docs/proofs.md derives both bounds.
"""

import math
from dataclasses import dataclass

from veilrec.errors import SettingsError

_TAIL = 53  # an error exceeds this many spreads with probability under 2^-64
_ERROR_ALLOWED = 0.48  # the rest of the half that rounding forgives is left to float64
_LARGEST_SUM = 2**40  # which errs by less than 0.02 up to this norm


@dataclass(frozen=True)
class Parameters:
    """A ciphertext is two polynomials of `degree` coefficients modulo the first prime."""

    degree: int
    primes: tuple[int, ...]
    variance: float  # of each small polynomial that the error multiplies by a ternary one

    @property
    def bits(self) -> int:
        return self.primes[0].bit_length()

    def scale(self, cohort: int) -> float:
        """A scale at which the sum of `cohort` ciphertexts rounds to the exact sum."""
        spread = self.degree * math.sqrt(cohort * self.variance / 6)
        return float(math.ceil(_TAIL * spread / _ERROR_ALLOWED))

    def largest_limit(self, cohort: int) -> int:
        """The largest L2 norm of one vector at which no coefficient of the sum reaches half the prime."""
        room = self.primes[0] / (2 * self.scale(cohort)) - 1
        largest_sum = min(room * math.sqrt(self.degree / 2), _LARGEST_SUM)
        return max(0, int(largest_sum / max(cohort, 2)))  # SEAL encodes only up to a quarter of the prime


# Fastest first, each within the 128-bit limits that SEAL checks. A second prime is never sent: encryption
# divides by it, which leaves only a rounding error.
CHOICES = (
    Parameters(8192, (1152921504606830593,), 10.5),
    Parameters(4096, (1152921504606830593,), 10.5),
    Parameters(4096, (1152921504606830593, 562949953216513), 1 / 12),
)


def largest_limit(cohort: int) -> int:
    """The largest L2 limit on one report for which a sum of `cohort` reports is exact."""
    if cohort < 1:
        raise SettingsError("A ckks sum needs at least one report.")
    return max(choice.largest_limit(cohort) for choice in CHOICES)


def choose(size: int, limit: int, cohort: int) -> Parameters:
    if not 0 <= limit <= largest_limit(cohort):
        raise SettingsError(
            f"A ckks sum of {cohort:,} reports is exact up to a norm of {largest_limit(cohort):,} each, "
            f"not {limit:,}. Use a smaller cohort, or shares."
        )
    exact = [choice for choice in CHOICES if limit <= choice.largest_limit(cohort)]
    return min(exact, key=lambda choice: -size % choice.degree)  # the first of those with least padding
