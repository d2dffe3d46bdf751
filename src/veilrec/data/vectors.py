"""Item vectors as short codes, in which they travel as one more item attribute."""

import hashlib
import re
import string
from collections.abc import Sequence

import numpy as np

from veilrec.errors import DataError

VECTORS = "(vectors)"
"""The attribute that holds the codes."""
CODE_LENGTH = 256
# A code is the vector's width, a `v`, and a letter or digit for each number that is kept.
_LEVELS = np.frombuffer((string.digits + string.ascii_letters)[:61].encode(), np.uint8)
_MIDDLE = len(_LEVELS) // 2
_VALUES = np.zeros(128, np.float32)
_VALUES[_LEVELS] = np.arange(len(_LEVELS)) - _MIDDLE
_CODE = re.compile(r"([1-9][0-9]{0,3})v([0-9a-zA-Y]+)")


def turned(vectors: np.ndarray) -> np.ndarray:
    """A rotation that spreads every number over all, cut to `CODE_LENGTH`. No catalogue changes it."""
    from scipy.fft import dct

    lots = np.frombuffer(hashlib.shake_128(b"item vectors").digest(4 * vectors.shape[1]), "<u4")
    return dct(vectors * (lots % 2 * 2.0 - 1), norm="ortho")[:, np.argsort(lots, kind="stable")[:CODE_LENGTH]]


def encode(vectors: np.ndarray) -> list[str]:
    """A code keeps a vector's direction. It is empty for a vector of zeros."""
    rows = _at_most_one(turned(_at_most_one(vectors)))
    letters = _LEVELS[np.rint(_MIDDLE * rows).astype(int) + _MIDDLE]
    return [
        f"{vectors.shape[1]}v{own.tobytes().decode()}" if row.any() else ""
        for own, row in zip(letters, rows, strict=True)
    ]


def decode(codes: Sequence[str]) -> np.ndarray:
    """Unit rows, and zeros for the items that have no code."""
    found = {at: own for at, code in enumerate(codes) if (own := _CODE.fullmatch(code))}
    kinds = {(int(own[1]), len(own[2])) for own in found.values()}
    if len(kinds) > 1:
        raise DataError(
            f"some item vectors have {min(kinds)[0]} numbers and others {max(kinds)[0]}; "
            "make them all with one model"
        )
    rows = np.zeros((len(codes), min(max(kinds, default=(0, 0))[1], CODE_LENGTH)), np.float32)
    if found:
        letters = np.frombuffer("".join(own[2][:CODE_LENGTH] for own in found.values()).encode(), np.uint8)
        rows[list(found)] = _VALUES[letters].reshape(len(found), -1)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-9)


def _at_most_one(rows: np.ndarray) -> np.ndarray:
    return rows / np.abs(rows).max(1, keepdims=True).clip(min=1e-300)
