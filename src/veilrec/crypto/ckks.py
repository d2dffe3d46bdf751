"""Exact sums of integer vectors under CKKS encryption, at 128-bit security.

A report is its ciphertexts' coefficients, bit-packed, and nothing else. Any coefficients below the prime are
a valid ciphertext, so nothing here shows that a report is honest: one bad report spoils the sum.
"""

import math
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numba import njit

from veilrec.crypto.ckks_parameters import Parameters, choose, largest_limit
from veilrec.errors import RefusedError, ReportError, SettingsError

if TYPE_CHECKING:
    from veilrec.crypto.ckks_library import Library

__all__ = ["Accumulator", "Ckks", "largest_limit"]

_SECRET_BYTES = 64


class Ckks:
    """Sums at most `cohort` int64 vectors of `size` entries, each of L2 norm at most `limit`."""

    def __init__(self, size: int, limit: int, cohort: int) -> None:
        if size < 1:
            raise SettingsError("A ckks report needs at least one value.")
        self.size = size
        self.cohort = cohort
        self.parameters = choose(size, limit, cohort)
        self.scale = self.parameters.scale(cohort)
        self._ciphertexts = math.ceil(size / self.parameters.degree)
        self.report_bytes = self._ciphertexts * 2 * self.parameters.degree * self.parameters.bits // 8

    def new_keys(self) -> tuple[bytes, bytes]:
        """(secret, public). Decrypt once with a secret, and release only the rounded sum with noise."""
        secret = os.urandom(_SECRET_BYTES)
        return secret, _library(self.parameters, self.scale).public_key(secret).tobytes()

    def encrypt(self, public: bytes, values: np.ndarray) -> bytes:
        """The caller keeps `values` within the limit: nobody can check that afterwards."""
        degree = self.parameters.degree
        # Dither of one unit a coefficient: without it, equal vectors round alike and their errors pile up.
        dither = np.random.default_rng().normal(0, math.sqrt(degree / 2) / self.scale, degree)
        plaintexts = _plaintexts(values.reshape(self.size), dither)
        encryptor = _encryptor(self.parameters, self.scale, bytes(public))
        ciphertexts = _library(self.parameters, self.scale).encrypt(encryptor, plaintexts)
        return b"".join(_pack(ciphertext, self.parameters.bits).data for ciphertext in ciphertexts)

    def accumulator(self) -> "Accumulator":
        return Accumulator(self)

    def decrypt(self, secret: bytes, total: bytes) -> np.ndarray:
        ciphertexts = self.coefficients(total).reshape(self._ciphertexts, -1)
        values = _library(self.parameters, self.scale).decrypt(secret, ciphertexts)
        return np.rint(values.reshape(-1)[: self.size]).astype(np.int64)

    def coefficients(self, report: bytes) -> np.ndarray:
        """Unpack and validate a report, or a sum of reports."""
        if len(report) != self.report_bytes:
            raise ReportError(f"An encrypted report has {len(report):,} bytes, not {self.report_bytes:,}.")
        coefficients = _unpack(np.require(np.frombuffer(report, np.uint64), None, "A"), self.parameters.bits)
        if coefficients.max() >= self.parameters.primes[0]:
            raise ReportError("An encrypted report has a coefficient that is out of range.")
        return coefficients


class Accumulator:
    """A running sum of reports. Adding ciphertexts is adding their coefficients modulo the prime."""

    def __init__(self, scheme: Ckks) -> None:
        self._scheme = scheme
        self._total: np.ndarray | None = None
        self._count = 0

    def add(self, report: bytes) -> None:
        """Add a report, or another accumulator's bytes. Those count as one: the caller tracks the cohort."""
        coefficients = self._scheme.coefficients(report)
        if self._count == self._scheme.cohort:
            raise RefusedError(f"A ckks sum of more than {self._count:,} reports could overflow.")
        self._count += 1
        if self._total is None:
            self._total = coefficients
        else:
            _add_modulo(self._total, coefficients, np.uint64(self._scheme.parameters.primes[0]))

    def to_bytes(self) -> bytes | None:
        return None if self._total is None else _pack(self._total, self._scheme.parameters.bits).tobytes()


def _plaintexts(values: np.ndarray, dither: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(values), len(dither)):
        plaintext = dither.copy()
        plaintext[: len(values) - start] += values[start : start + len(dither)]
        yield plaintext


@lru_cache(maxsize=8)
def _library(parameters: Parameters, scale: float) -> "Library":
    from veilrec.crypto.ckks_library import Library  # only encrypting and decrypting need TenSEAL

    return Library(parameters, scale)


@lru_cache(maxsize=4)
def _encryptor(parameters: Parameters, scale: float, public: bytes) -> Any:
    shape = (2, len(parameters.primes), parameters.degree)
    if len(public) != 8 * math.prod(shape):
        raise ReportError(f"A ckks public key has {len(public):,} bytes, not {8 * math.prod(shape):,}.")
    key = np.frombuffer(public, np.uint64)
    in_range = key.reshape(shape) < np.array(parameters.primes, np.uint64)[:, None]
    if not (in_range.all() and key.all()):  # real keys all but never hold a zero
        raise ReportError("A ckks public key has a coefficient that is out of range.")
    return _library(parameters, scale).encryptor(key)


@njit(cache=True)
def _add_modulo(total: np.ndarray, term: np.ndarray, prime: np.uint64) -> None:
    for i in range(len(total)):
        both = total[i] + term[i]
        total[i] = both - prime if both >= prime else both


@njit(cache=True)
def _pack(values: np.ndarray, bits: int) -> np.ndarray:
    """Concatenate `bits`-bit values, lowest bit first. Their count is a multiple of 64."""
    words = np.zeros(len(values) * bits // 64, np.uint64)
    for i in range(len(values)):
        word, offset = i * bits >> 6, i * bits & 63
        words[word] |= values[i] << np.uint64(offset)
        if offset + bits > 64:
            words[word + 1] = values[i] >> np.uint64(64 - offset)
    return words


@njit(cache=True)
def _unpack(words: np.ndarray, bits: int) -> np.ndarray:
    values = np.empty(len(words) * 64 // bits, np.uint64)
    for i in range(len(values)):
        word, offset = i * bits >> 6, i * bits & 63
        value = words[word] >> np.uint64(offset)
        if offset + bits > 64:
            value |= words[word + 1] << np.uint64(64 - offset)
        values[i] = value & np.uint64((1 << bits) - 1)
    return values
