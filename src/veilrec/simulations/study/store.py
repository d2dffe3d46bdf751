"""Cells run side by side and are kept at once, under a key that covers all that could change them."""

import functools
import hashlib
import json
import platform
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from veilrec.errors import StorageError
from veilrec.plugins import loaded
from veilrec.progress import Progress
from veilrec.simulations.hosting.workers import WorkerDied, Workers, core_count
from veilrec.simulations.study.cells import Cell, Record
from veilrec.simulations.study.sources import Splits
from veilrec.storage import write_json
from veilrec.training.folder import make_private, stored_json

_CELLS, _LOCK = "cells", ".study.lock"
_LIBRARIES = "veilrec numpy scipy numba torch opacus flwr tenseal implicit scikit-learn"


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
            stored = stored_json(self._out / _CELLS / f"{key}.json")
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


Done = tuple[Cell, Record]


class Runner:
    """Cells run in other processes, so that a crash stops no other cell. `workers=1` is this process."""

    def __init__(
        self, splits: Splits, store: Store, workers: int | None, ray: str | None, progress: Progress
    ) -> None:
        self._splits, self._store, self._progress = splits, store, progress
        self._wanted, self._ray = workers, ray
        self._workers: Workers[Splits] | None = None

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = None

    def run(self, stage: str, labelled: Sequence[tuple[Cell, str]]) -> None:
        """Afterwards the store has a record of each cell."""
        waiting = {self._store.key(cell): (cell, label) for cell, label in labelled}
        everything = len(waiting)
        waiting = {key: own for key, own in waiting.items() if self._store.get(own[0]) is None}
        if kept := everything - len(waiting):
            self._progress.say(f"{stage}: {kept:,} of {everything:,} already done")
        started = time.monotonic()
        # Seed by seed, the cells done so far are a fair sample of those left. References are the slowest,
        # and would leave workers idle if they came last.
        cells = sorted(
            (cell for cell, _ in waiting.values()), key=lambda cell: (cell.settings.seed, not cell.reference)
        )
        for done, (cell, record) in enumerate(self._results(cells), 1):
            self._store.put(cell, record)
            left = timedelta(seconds=round((time.monotonic() - started) / done * (len(waiting) - done)))
            label, ndcg = waiting[self._store.key(cell)][1], f"ndcg@{cell.settings.top}"
            error = record.get("error")
            outcome = f"{ndcg} {record['metrics'][ndcg]:.5f}" if error is None else f"FAILED: {error}"
            self._progress.say(f"{stage} {kept + done}/{everything}, {left} left  {label}: {outcome}")

    def _results(self, cells: list[Cell]) -> Iterator[Done]:
        waiting = deque(cells)
        while waiting:
            out: dict[str, Cell] = {}
            try:
                yield from self._through_workers(waiting, out)
            except WorkerDied:
                self.close()
                yield from map(self._alone, out.values())

    def _alone(self, cell: Cell) -> Done:
        """After a crash, the way to tell the cell that caused it from those that were beside it."""
        try:
            (done,) = self._through_workers(deque([cell]), {})
        except WorkerDied as error:
            self.close()
            return cell, {"error": str(error)}
        return done

    def _through_workers(self, waiting: deque[Cell], out: dict[str, Cell]) -> Iterator[Done]:
        """`out` holds the cells that have been handed over and have not come back."""

        def jobs() -> Iterator[Callable[[Splits], tuple[str, Record]]]:
            while waiting:
                cell = waiting.popleft()
                out[key := self._store.key(cell)] = cell
                yield partial(_run, key, cell)

        count = min(self._wanted or core_count(), len(waiting))
        if self._workers and self._workers.count < count and not self._ray:
            self.close()
        if self._workers is None:
            self._workers = Workers(self._splits, count, self._ray, apart=self._wanted != 1)
        for key, record in self._workers.map(jobs()):
            yield out.pop(key), record


def _run(key: str, cell: Cell, splits: Splits) -> tuple[str, Record]:
    return key, cell.run(splits)
