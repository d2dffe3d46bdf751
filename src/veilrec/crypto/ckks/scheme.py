"""A report is its ciphertexts' residues, bit-packed, under a mask that only the key holder can remove.

Any residues are a valid ciphertext, so one bad report spoils the sum, and a crafted one makes it show the
key. The mask keeps the other reports hidden even then.
"""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from veilrec.crypto.ckks.encoding import CHOICES, Encoding, Parameters, largest_limit
from veilrec.crypto.ckks.residues import Polynomials
from veilrec.crypto.randomness import Stream
from veilrec.errors import SettingsError, require_extra

if TYPE_CHECKING:
    from veilrec.crypto.ckks.library import Library

_SECRET_BYTES = 64


class Ckks:
    """Sums at most `cohort` int64 vectors of `size` entries, none of them larger than `limit`."""

    def __init__(self, size: int, limit: int, cohort: int) -> None:
        if limit > largest_limit(cohort):
            raise SettingsError(
                f"a ckks sum of {cohort:,} reports this large could overflow; use --aggregation shares"
            )
        encodings = [Encoding(parameters, limit, cohort) for parameters in CHOICES]
        self._size = size
        self._encoding = min(
            (encoding for encoding in encodings if encoding.digits),
            key=lambda encoding: _polynomials(encoding, size, 2).packed_bytes,
        )
        self.parameters = self._encoding.parameters
        self._half, self._report = (_polynomials(self._encoding, size, halves) for halves in (1, 2))
        self.report_bytes = self._report.packed_bytes
        self.key_bytes = _key(self.parameters).packed_bytes

    def new_keys(self) -> tuple[bytes, bytes]:
        """(secret, public), for one sum."""
        secret = os.urandom(_SECRET_BYTES)
        return secret, _key(self.parameters).pack(_library(self.parameters).public_key(secret).copy())

    def encrypt(self, public: bytes, values: np.ndarray, seed: bytes) -> bytes:
        """`seed` is new for each report. Nobody can check afterwards that `values` were within the limit."""
        plaintexts = self._encoding.encode(values.reshape(self._size))
        encryptor = _encryptor(self.parameters, public)
        halves = _library(self.parameters).encrypt_zeros(encryptor, len(plaintexts))
        self._half.add(halves[0], plaintexts)
        self._half.add(halves[0], self._mask(seed))
        return self._report.pack(halves)

    def accumulator(self) -> "Accumulator":
        return Accumulator(self._report)

    def decrypt(self, secret: bytes, total: bytes, seeds: Iterable[bytes], noise: np.ndarray) -> np.ndarray:
        """The sum of the reports that were masked with `seeds`, and of `noise`.

        The noise goes in first. Otherwise a crafted report could put the exact sum at the edge of the range,
        and see whether it wraps.
        """
        halves = self._report.unpack(total).reshape(2, *self._half.shape)
        masks = np.zeros(self._half.shape, np.int64)
        for seed in seeds:
            self._half.add(masks, self._mask(seed))
        self._half.add(halves[0], self._half.negated(masks))
        self._half.add(halves[0], self._encoding.encode(noise))
        plaintexts = _library(self.parameters).decrypt(secret, halves)
        return np.concatenate([self._encoding.decode(plaintext) for plaintext in plaintexts])[: self._size]

    def _mask(self, seed: bytes) -> np.ndarray:
        return self._half.uniform(Stream(seed, b"mask"))


class Accumulator:
    """A running sum of reports. Adding ciphertexts is adding their residues."""

    def __init__(self, report: Polynomials) -> None:
        self._report = report
        self._total = np.zeros(report.shape, np.int64)

    def add(self, report: bytes) -> None:
        self._report.add(self._total, self._report.unpack(report))

    def merge(self, other: "Accumulator") -> None:
        self._report.add(self._total, other._total)

    def to_bytes(self) -> bytes:
        return self._report.pack(self._total)


def _polynomials(encoding: Encoding, size: int, halves: int) -> Polynomials:
    parameters = encoding.parameters
    return Polynomials(halves * encoding.plaintexts(size), parameters.primes, parameters.degree)


def _key(parameters: Parameters) -> Polynomials:
    return Polynomials(2, parameters.key_primes, parameters.degree)


@lru_cache
def _library(parameters: Parameters) -> "Library":
    require_extra("ckks", "--aggregation ckks")
    from veilrec.crypto.ckks.library import Library  # only keys, encrypting and decrypting need TenSEAL

    return Library(parameters)


@lru_cache(maxsize=1)
def _encryptor(parameters: Parameters, public: bytes) -> Any:
    return _library(parameters).encryptor(_key(parameters).unpack(public))
