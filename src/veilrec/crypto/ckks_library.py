"""Every call into TenSEAL. Keys and ciphertexts go in and out as arrays of coefficients.

SEAL never parses a peer's bytes: it loads only what is framed here. It saves and loads by path alone, so
public keys and ciphertexts pass through a temporary folder. Secret keys and plaintexts stay in memory.
"""

import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from tenseal import sealapi

from veilrec.crypto.ckks_parameters import Parameters
from veilrec.errors import ReportError, StorageError

_HEADER = struct.Struct("<HBBBBHQ")  # magic, header size, major, minor, compression, reserved, total size
_FIELDS = struct.Struct(
    "<4Q?QQQdQ"
)  # parameters' id, in NTT form, polynomials, degree, primes, scale, factor


class Library:
    """One set of parameters at one scale. A plaintext is `degree` reals: two to each complex slot."""

    def __init__(self, parameters: Parameters, scale: float) -> None:
        self._parameters = parameters
        self._scale = scale
        self._context = self._new_context()
        self._encoder = sealapi.CKKSEncoder(self._context)

    def public_key(self, secret: bytes) -> np.ndarray:
        key = sealapi.PublicKey()
        sealapi.KeyGenerator(self._context, self._secret_key(secret)).create_public_key(key)
        with _scratch_file() as path:
            count = 2 * len(self._parameters.primes) * self._parameters.degree
            return _save(key, path, count, zstandard.ZstdDecompressor())

    def encryptor(self, public_key: np.ndarray) -> Any:
        key = sealapi.PublicKey()
        with _scratch_file() as path:
            self._load(key, path, public_key, self._context.key_parms_id(), 1.0)
        return sealapi.Encryptor(self._context, key)

    def encrypt(self, encryptor: Any, plaintexts: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        encoded, ciphertext = sealapi.Plaintext(), sealapi.Ciphertext()
        decompressor = zstandard.ZstdDecompressor()
        with _scratch_file() as path:
            for plaintext in plaintexts:
                try:
                    self._encoder.encode(plaintext.view(np.complex128).tolist(), self._scale, encoded)
                except ValueError as error:
                    raise ReportError("A vector is too far above its norm limit to encrypt.") from error
                encryptor.encrypt(encoded, ciphertext)
                yield _save(ciphertext, path, 2 * self._parameters.degree, decompressor)

    def decrypt(self, secret: bytes, ciphertexts: np.ndarray) -> np.ndarray:
        decryptor = sealapi.Decryptor(self._context, self._secret_key(secret))
        encoded, ciphertext = sealapi.Plaintext(), sealapi.Ciphertext()
        slots = np.empty((len(ciphertexts), self._parameters.degree // 2), np.complex128)
        with _scratch_file() as path:
            for index, coefficients in enumerate(ciphertexts):
                self._load(ciphertext, path, coefficients, self._context.first_parms_id(), self._scale)
                decryptor.decrypt(ciphertext, encoded)
                slots[index] = self._encoder.decode_complex(encoded)
        return slots.view(np.float64)

    def _new_context(self, seed: bytes | None = None) -> Any:
        settings = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
        settings.set_poly_modulus_degree(self._parameters.degree)
        settings.set_coeff_modulus([sealapi.Modulus(prime) for prime in self._parameters.primes])
        if seed is not None:
            settings.set_random_generator(sealapi.Blake2xbPRNGFactory(struct.unpack("<8Q", seed)))
        context = sealapi.SEALContext(settings, True, sealapi.SEC_LEVEL_TYPE.TC128)
        if not context.parameters_set():
            raise ValueError(context.parameters_error_message())
        return context

    def _secret_key(self, secret: bytes) -> Any:
        """A seeded context repeats its stream at every use, so it must make nothing but this key."""
        return sealapi.KeyGenerator(self._new_context(secret)).secret_key()

    def _load(
        self, target: Any, path: Path, coefficients: np.ndarray, level: list[int], scale: float
    ) -> None:
        degree = self._parameters.degree
        fields = _FIELDS.pack(*level, True, 2, degree, len(coefficients) // (2 * degree), scale, 1)
        path.write_bytes(
            _frame(fields + _frame(struct.pack("<Q", len(coefficients)) + coefficients.tobytes()))
        )
        target.load(self._context, str(path))
        path.unlink()


def _frame(body: bytes) -> bytes:
    header = sealapi.Serialization.SEALHeader()
    version = header.version_major, header.version_minor
    return _HEADER.pack(header.magic, _HEADER.size, *version, 0, 0, _HEADER.size + len(body)) + body


def _save(source: Any, path: Path, count: int, decompressor: zstandard.ZstdDecompressor) -> np.ndarray:
    """The coefficients end the saved object, which SEAL always compresses."""
    try:
        source.save(str(path))
    except RuntimeError as error:
        raise OSError(error) from error
    body = decompressor.decompress(memoryview(path.read_bytes())[_HEADER.size :])
    path.unlink()  # some file systems flush a file that is overwritten
    return np.frombuffer(body[-8 * count :], np.uint64)


@contextmanager
def _scratch_file() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="veilrec-") as folder:
            yield Path(folder, "object")
    except OSError as error:
        raise StorageError(
            f"ckks cannot write a temporary file ({error}). Free space or set TMPDIR."
        ) from error
