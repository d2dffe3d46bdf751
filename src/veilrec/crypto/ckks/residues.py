"""Polynomials as int64 arrays indexed by polynomial, prime and coefficient: adding and packing them."""

import math

import numpy as np

from veilrec.crypto.randomness import Stream
from veilrec.errors import ReportError
from veilrec.jit import kernel


class Polynomials:
    """`count` polynomials of `degree` coefficients, modulo each of `primes`."""

    def __init__(self, count: int, primes: tuple[int, ...], degree: int) -> None:
        self.shape = count, len(primes), degree
        self._primes, self._bits = np.array(primes), max(primes).bit_length()
        self.packed_bytes = math.prod(self.shape) * self._bits // 8

    def add(self, total: np.ndarray, term: np.ndarray) -> None:
        _add(total.reshape(self.shape), term.reshape(self.shape), self._primes)

    def negated(self, residues: np.ndarray) -> np.ndarray:
        return -residues % self._primes[:, None]

    def uniform(self, stream: Stream) -> np.ndarray:
        """Each prime is just under a power of two, so a second draw is rare."""
        residues = np.empty(self.shape, np.int64)
        while True:
            stream.fill(residues)
            residues &= 2**self._bits - 1
            if self._are_reduced(residues):
                return residues

    def pack(self, residues: np.ndarray) -> bytes:
        return _pack(residues.reshape(-1).view(np.uint64), self._bits).tobytes()

    def unpack(self, packed: bytes) -> np.ndarray:
        if len(packed) != self.packed_bytes:
            raise ReportError(f"a ckks key or report has {len(packed):,} bytes, not {self.packed_bytes:,}")
        residues = _unpack(np.frombuffer(packed, np.uint64), self._bits).view(np.int64).reshape(self.shape)
        if not self._are_reduced(residues):
            raise ReportError("a ckks key or report has a coefficient that is out of range")
        return residues

    def _are_reduced(self, residues: np.ndarray) -> bool:
        return bool((residues.max(axis=2) < self._primes).all())


@kernel
def _add(total: np.ndarray, term: np.ndarray, primes: np.ndarray) -> None:
    for polynomial in range(len(total)):
        for k, prime in enumerate(primes):
            sums, terms = total[polynomial, k], term[polynomial, k]
            for j in range(len(sums)):
                both = sums[j] + terms[j]
                sums[j] = both - prime if both >= prime else both


@kernel
def _pack(values: np.ndarray, bits: int) -> np.ndarray:
    """Concatenate `bits`-bit values, lowest bit first. Their count is a multiple of 64."""
    words = np.zeros(len(values) * bits // 64, np.uint64)
    for i in range(len(values)):
        word, offset = i * bits >> 6, i * bits & 63
        words[word] |= values[i] << np.uint64(offset)
        if offset + bits > 64:
            words[word + 1] = values[i] >> np.uint64(64 - offset)
    return words


@kernel
def _unpack(words: np.ndarray, bits: int) -> np.ndarray:
    values = np.empty(len(words) * 64 // bits, np.uint64)
    for i in range(len(values)):
        word, offset = i * bits >> 6, i * bits & 63
        value = words[word] >> np.uint64(offset)
        if offset + bits > 64:
            value |= words[word + 1] << np.uint64(64 - offset)
        values[i] = value & np.uint64((1 << bits) - 1)
    return values
