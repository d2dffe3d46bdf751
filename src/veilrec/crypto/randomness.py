"""Where every secret random value comes from, and how a 32-byte seed becomes a long stream."""

import hashlib
import json
import operator
import os

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

SEED_BYTES = 32

_ZEROS = memoryview(bytes(1 << 16))
# Both modes give the same keystream, and GCM's tag is never used. OpenSSL's GCM is the faster with 512-bit
# AES instructions, and otherwise half as fast. A fixed nonce is safe: each (seed, label) has its own key.
_HAS_WIDE_AES = "AVX512_ICL" in np.show_config("dicts")["SIMD Extensions"].get("found", ())
_COUNTER_MODE = modes.GCM(bytes(12)) if _HAS_WIDE_AES else modes.CTR((2).to_bytes(16, "big"))


def _derive(seed: bytes, label: bytes) -> bytes:
    return hashlib.blake2b(label, key=seed, digest_size=SEED_BYTES).digest()


class Stream:
    """The AES-256 counter-mode expansion of (seed, label), read in order."""

    def __init__(self, seed: bytes, label: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(_derive(seed, label)), _COUNTER_MODE).encryptor()

    def fill(self, array: np.ndarray) -> np.ndarray:
        """Overwrite a contiguous array with the next bytes, and return it."""
        target = array.data.cast("B")
        for start in range(0, len(target), len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: len(target) - start], target[start:])
        return array

    def words(self, count: int) -> np.ndarray:
        """The next `count` uniform int64 values."""
        words = np.empty(count, np.int64)
        return self.fill(words) if count else words


class Randomness:
    """A source of keys: the operating system's, or a repeatable one that gives no privacy."""

    def __init__(self, seed: bytes | None) -> None:
        self._seed = seed
        self._drawn = 0

    @classmethod
    def secure(cls) -> "Randomness":
        """Holds no state, so a forked or pickled copy repeats nothing."""
        return cls(None)

    @classmethod
    def seeded(cls, seed: int) -> "Randomness":
        return cls(bytes(SEED_BYTES)).child(seed)

    def child(self, *labels: str | int) -> "Randomness":
        """An independent source. If seeded, it depends on the seed and labels alone, not on earlier draws."""
        if self._seed is None:
            return self
        path = json.dumps([label if isinstance(label, str) else operator.index(label) for label in labels])
        return Randomness(_derive(self._seed, b"child" + path.encode()))

    def key(self) -> bytes:
        """32 new bytes."""
        if self._seed is None:
            return os.urandom(SEED_BYTES)
        self._drawn += 1
        return _derive(self._seed, b"key%d" % self._drawn)

    def uniform(self, count: int) -> np.ndarray:
        """`count` float64 values in [0, 1)."""
        return (Stream(self.key(), b"uniform").words(count) & (2**53 - 1)) * 2.0**-53
