"""Public-key encryption of seeds: HPKE (RFC 9180) with X25519, HKDF-SHA256 and AES-256-GCM."""

from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from veilrec.crypto.randomness import SEED_BYTES
from veilrec.errors import ReportError

KEY_BYTES = 32
SEALED_OVERHEAD = KEY_BYTES + 16  # the sender's one-time public key and the tag

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_private_key = lru_cache(maxsize=16)(X25519PrivateKey.from_private_bytes)
_public_key = lru_cache(maxsize=16)(X25519PublicKey.from_public_bytes)


def new_key_pair() -> tuple[bytes, bytes]:
    """(private, public)."""
    private = X25519PrivateKey.generate()
    return private.private_bytes_raw(), private.public_key().public_bytes_raw()


def seal(public: bytes, seed: bytes, info: bytes) -> bytes:
    """Encrypt `seed` so that it opens only with the private key and the same `info`."""
    try:
        return _SUITE.encrypt(seed, _public_key(public), info=info)
    except ValueError as error:
        raise ReportError("the recipient's public key is not a usable X25519 key") from error


def unseal(private: bytes, sealed: bytes, info: bytes) -> bytes:
    if len(sealed) != SEED_BYTES + SEALED_OVERHEAD:
        raise ReportError("a sealed seed has the wrong length")
    key = _private_key(private)
    try:
        return _SUITE.decrypt(sealed, key, info=info)
    except (InvalidTag, ValueError) as error:
        raise ReportError("a sealed seed is damaged, or was made for another key or context") from error
