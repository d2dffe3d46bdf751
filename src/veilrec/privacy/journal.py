"""The answers that a party has given, so that it never gives a second one for the same round."""

from pathlib import Path
from typing import Any

import numpy as np

from veilrec.storage import read_arrays, write_arrays


class Journal:
    """Arrays and JSON values by round. With a `folder`, an entry is on disk before `put` returns."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._memory: dict[str, dict[str, Any]] = {}

    def get(self, key: str) -> dict[str, Any] | None:
        if self._folder is None:
            return self._memory.get(key)
        path = self._folder / f"{key}.safetensors"
        return read_arrays(path) if path.exists() else None

    def put(self, key: str, entry: dict[str, Any]) -> None:
        if self._folder is None:
            self._memory[key] = entry
        else:
            write_arrays(self._folder / f"{key}.safetensors", entry, secret=True)

    def discard(self, key: str) -> None:
        if self._folder is None:
            self._memory.pop(key, None)
        else:
            (self._folder / f"{key}.safetensors").unlink(missing_ok=True)


def as_array(content: bytes) -> np.ndarray:
    """Bytes as a journal stores them."""
    return np.frombuffer(content, np.uint8)
