"""The answers that a party has given, so that it never gives a second one for the same round."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from veilrec.errors import StorageError
from veilrec.storage import pack_arrays, read_arrays, write_arrays


class Journal:
    """Arrays and JSON values by round. With a `folder`, an entry is on disk before `put` returns."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._memory: dict[str, dict[str, Any]] = {}

    def get(self, key: str) -> dict[str, Any] | None:
        if self._folder is None:
            return self._memory.get(key)
        path = _path(self._folder, key)
        if not path.exists():
            return None
        entry = read_arrays(path)
        if str(entry.pop("checksum", None)) != _checksum(key, entry):
            raise StorageError(f"{path} is damaged: its checksum is for another entry")
        return entry

    def put(self, key: str, entry: dict[str, Any]) -> None:
        if self._folder is None:
            self._memory[key] = entry
        else:
            write_arrays(_path(self._folder, key), entry | {"checksum": _checksum(key, entry)}, secret=True)

    def discard(self, key: str) -> None:
        if self._folder is None:
            self._memory.pop(key, None)
        else:
            _path(self._folder, key).unlink(missing_ok=True)


def as_array(content: bytes) -> np.ndarray:
    """Bytes as a journal stores them."""
    return np.frombuffer(content, np.uint8)


def _path(folder: Path, key: str) -> Path:
    return folder / f"{key}.safetensors"


def _checksum(key: str, entry: dict[str, Any]) -> str:
    """It covers the key, so that one round's answer cannot pass for another's."""
    return hashlib.sha256(pack_arrays({key: entry})).hexdigest()
