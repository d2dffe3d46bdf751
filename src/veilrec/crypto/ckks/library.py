"""Every call into TenSEAL. Keys and ciphertexts go in and out as arrays of residues.

SEAL never parses a peer's bytes: it loads only what is framed here. It saves and loads by path alone, so
public keys and ciphertexts pass through a temporary folder. Secret keys and plaintexts stay in memory.
"""

import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from tenseal import sealapi
from tenseal.sealapi import util

from veilrec.crypto.ckks.encoding import Parameters
from veilrec.errors import StorageError

_HEADER = struct.Struct("<HBBBBHQ")  # magic, header size, major, minor, compression, reserved, total size
_FIELDS = struct.Struct("<4Q?QQQdQ")  # level, in NTT form, polynomials, degree, primes, scale, correction


class Library:
    """A key is in SEAL's NTT form. Ciphertexts and plaintexts are plain coefficients."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._context = self._new_context()

    def public_key(self, secret: bytes) -> np.ndarray:
        key = sealapi.PublicKey()
        sealapi.KeyGenerator(self._context, self._secret_key(secret)).create_public_key(key)
        with _scratch_file() as path:
            return self._save(key, path, len(self._parameters.key_primes))

    def encryptor(self, public_key: np.ndarray) -> Any:
        key = sealapi.PublicKey()
        with _scratch_file() as path:
            self._load(key, path, public_key, self._context.key_parms_id())
        return sealapi.Encryptor(self._context, key)

    def encrypt_zeros(self, encryptor: Any, count: int) -> np.ndarray:
        """The first polynomial of each of `count` fresh ciphertexts, and the second of each."""
        primes, ciphertext = len(self._parameters.primes), sealapi.Ciphertext()
        evaluator = sealapi.Evaluator(self._context)
        halves = np.empty((2, count, primes, self._parameters.degree), np.int64)
        with _scratch_file() as path:
            for index in range(count):
                encryptor.encrypt_zero(ciphertext)
                evaluator.transform_from_ntt_inplace(ciphertext)
                halves[:, index] = self._save(ciphertext, path, primes)
        return halves

    def decrypt(self, secret: bytes, halves: np.ndarray) -> Iterator[np.ndarray]:
        """Each ciphertext's plaintext. SEAL's evaluator would refuse a second polynomial of zeros."""
        degree, primes = self._parameters.degree, self._parameters.primes
        tables = [util.NTTTables(degree.bit_length() - 1, sealapi.Modulus(prime)) for prime in primes]
        decryptor = sealapi.Decryptor(self._context, self._secret_key(secret))
        plaintext, ciphertext = sealapi.Plaintext(), sealapi.Ciphertext()
        with _scratch_file() as path:
            for pair in halves.swapaxes(0, 1):
                transformed = [list(map(util.ntt_negacyclic_harvey, half.tolist(), tables)) for half in pair]
                self._load(ciphertext, path, np.array(transformed), self._context.first_parms_id())
                decryptor.decrypt(ciphertext, plaintext)
                rows = [[plaintext[k * degree + j] for j in range(degree)] for k in range(len(primes))]
                # TenSEAL binds the lazy transform under this name, so a residue can be up to twice its prime.
                yield np.array(list(map(util.inverse_ntt_negacyclic_harvey, rows, tables)))

    def _new_context(self, seed: bytes | None = None) -> Any:
        settings = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
        settings.set_poly_modulus_degree(self._parameters.degree)
        settings.set_coeff_modulus([sealapi.Modulus(prime) for prime in self._parameters.key_primes])
        if seed is not None:
            settings.set_random_generator(sealapi.Blake2xbPRNGFactory(struct.unpack("<8Q", seed)))
        context = sealapi.SEALContext(settings, False, sealapi.SEC_LEVEL_TYPE.TC128)
        if not context.parameters_set():
            raise ValueError(context.parameters_error_message())
        return context

    def _secret_key(self, secret: bytes) -> Any:
        """A seeded context repeats its stream at every use, so it must make nothing but this key."""
        return sealapi.KeyGenerator(self._new_context(secret)).secret_key()

    def _load(self, target: Any, path: Path, pair: np.ndarray, level: list[int]) -> None:
        polynomials, primes, degree = pair.shape
        fields = _FIELDS.pack(*level, True, polynomials, degree, primes, 1.0, 1)
        path.write_bytes(_frame(fields + _frame(struct.pack("<Q", pair.size) + pair.tobytes())))
        target.load(self._context, str(path))
        path.unlink()

    def _save(self, source: Any, path: Path, primes: int) -> np.ndarray:
        """The residues end the saved object, which SEAL always compresses."""
        try:
            source.save(str(path))
            body = zstandard.ZstdDecompressor().decompress(memoryview(path.read_bytes())[_HEADER.size :])
        except (
            RuntimeError,
            zstandard.ZstdError,
        ) as error:  # TenSEAL does not notice if its last write fails
            raise OSError(error) from error
        path.unlink()  # some file systems flush a file that is overwritten
        count = 2 * primes * self._parameters.degree
        return np.frombuffer(body, np.int64, offset=len(body) - 8 * count).reshape(2, primes, -1)


def _frame(body: bytes) -> bytes:
    header = sealapi.Serialization.SEALHeader()
    version = header.version_major, header.version_minor
    return _HEADER.pack(header.magic, _HEADER.size, *version, 0, 0, _HEADER.size + len(body)) + body


@contextmanager
def _scratch_file() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="veilrec-") as folder:
            yield Path(folder, "object")
    except OSError as error:
        raise StorageError(
            f"ckks cannot write a temporary file ({error}); free space or set TMPDIR"
        ) from error
