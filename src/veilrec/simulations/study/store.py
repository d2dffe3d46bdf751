"""Finished cells on disk, under a key that changes with anything that could change them."""

import functools
import hashlib
import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from veilrec.errors import StorageError
from veilrec.plugins import loaded
from veilrec.simulations.study.cells import Cell, Record
from veilrec.storage import read_json, write_json
from veilrec.training.folder import make_private

_CELLS, _LOCK = "cells", ".study.lock"
_LIBRARIES = "veilrec numpy scipy numba torch opacus dp-accounting flwr tenseal implicit scikit-learn"


class Store:
    """With no folder, records last as long as the store."""

    def __init__(self, out: Path | None) -> None:
        if out and out.exists() and not (out.is_dir() and ((out / _LOCK).exists() or _is_ours(out))):
            raise StorageError(f"{out} exists and is not a study folder; choose another --out")
        self._out, self._records = out, dict[str, Record]()
        self.code: dict[str, Any] = {
            "versions": _versions(),
            "source_sha256": _source_digest(),
            "plugins": [{"file": Path(own.path).name, "sha256": own.digest} for own in loaded()],
        }
        self._code = json.dumps(self.code)

    def key(self, cell: Cell) -> str:
        return hashlib.sha256((self._code + cell.identity()).encode()).hexdigest()[:32]

    def get(self, cell: Cell) -> Record | None:
        """A damaged file counts as missing, so its cell runs again."""
        key = self.key(cell)
        if key not in self._records and self._out:
            try:
                stored = read_json(self._out / _CELLS / f"{key}.json")
            except StorageError:
                return None
            if stored.get("sha256") == _checksum(key, stored.get("record")):
                self._records[key] = stored["record"]
        return self._records.get(key)

    def put(self, cell: Cell, record: Record) -> None:
        """A failure is not written, so the next attempt tries again."""
        key = self.key(cell)
        self._records[key] = record
        if self._out and "error" not in record:
            fields = {"cell": json.loads(cell.identity()), "record": record, "sha256": _checksum(key, record)}
            write_json(self._out / _CELLS / f"{key}.json", fields, secret=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Two studies in one folder would mix their tables and figures."""
        if self._out is None:
            yield
            return
        make_private(self._out)
        try:
            held = FileLock(self._out / _LOCK, blocking=False).acquire()
        except Timeout as error:
            raise StorageError(f"another study is running in {self._out}") from error
        with held:
            for name in (_CELLS, "figures"):
                make_private(self._out / name)
            yield


def _is_ours(out: Path) -> bool:
    """Empty, or a study that was copied without its hidden files."""
    return not any(out.iterdir()) or ((out / _CELLS).is_dir() and (out / "study.json").is_file())


def _checksum(key: str, record: object) -> str:
    return hashlib.sha256(json.dumps([key, record]).encode()).hexdigest()


@functools.cache
def _versions() -> dict[str, str]:
    found = {name: own.version for name in _LIBRARIES.split() for own in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **found}


@functools.cache
def _source_digest() -> str:
    """A checkout changes without a change of version."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
