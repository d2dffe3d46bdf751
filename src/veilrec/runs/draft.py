"""A run in the making. Killed at any point, it resumes with the same command and pays for nothing twice."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from veilrec.crypto.randomness import Randomness
from veilrec.errors import StorageError
from veilrec.privacy.accounting import Budget
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.rounds import new_task
from veilrec.runs.run import AUDIT, CATALOGUE, LEDGER, MODEL, REPORT, RESULT, SETTINGS, Run
from veilrec.storage import read_json, write_atomically, write_json

# Holds the noisy sums so far and a hash of the data, and goes when the run is finished.
WORK = "unfinished"
_IDENTITY = f"{WORK}/identity.json"
# Where the successor of an overwritten run is made, so that the old one stays whole until then.
_NEXT = "replacement"
_LOCK = ".training.lock"


class Identity(BaseModel):
    """What makes two attempts the same run."""

    settings: dict[str, Any]
    data: str
    task: str
    split_seed: int

    @classmethod
    def of(cls, out: Path | None, settings: dict[str, Any], data: str, randomness: Randomness) -> Self:
        """That of the unfinished run in `out` if it has these settings and this data, or else a new one."""
        new = cls(
            settings=json.loads(json.dumps(settings)),
            data=data,
            task=new_task(randomness),
            split_seed=int.from_bytes(randomness.child("split").key()[:6]),
        )
        if out is None or new.obstacle(_place(out)):
            return new
        return cls.read(_place(out))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path / _IDENTITY))
        except ValidationError as error:
            raise StorageError(f"{path / _IDENTITY} is damaged") from error

    def obstacle(self, path: Path) -> str | None:
        """Why the draft in `path` cannot be taken up as this run, if it cannot."""
        try:
            stored = self.read(path)
            Ledger.open(path / LEDGER)
        except StorageError as error:
            return str(error)
        for name, value in stored.settings.items():
            if self.settings.get(name) != value:
                return f"it was started with {name} = {value}"
        return None if stored.data == self.data else "it was started on other data"


@dataclass(frozen=True)
class Draft:
    task: str
    ledger: Ledger
    journal: Journal | None = None
    path: Path | None = None
    home: Path | None = None

    def finish(self, run: Run) -> Run:
        if self.path is None or self.home is None:
            return run
        run.write(self.path)
        if self.path != self.home:
            for name in (RESULT, AUDIT, REPORT):
                (self.home / name).unlink(missing_ok=True)
            for name in (LEDGER, SETTINGS, MODEL, CATALOGUE, RESULT):
                write_atomically(self.home / name, (self.path / name).read_bytes())
            shutil.rmtree(self.path)
        shutil.rmtree(self.home / WORK, ignore_errors=True)
        return Run.open(self.home)


@contextmanager
def draft(
    out: Path | None, identity: Identity, budget: Budget, *, overwrite: bool = False
) -> Iterator[Draft]:
    """Start a run in `out`, or take up the unfinished one there. With no `out`, nothing is stored."""
    if out is None:
        yield Draft(identity.task, Ledger(budget))
        return
    check_destination(out, overwrite=overwrite)
    with _only_trainer(out):
        check_destination(out, overwrite=overwrite)
        path = _place(out)
        if _has_spent(path) and (obstacle := identity.obstacle(path)):
            if not overwrite:
                raise StorageError(
                    f"cannot resume the run in {out}: {obstacle}; pass --overwrite to start again"
                )
            path = out / _NEXT
            shutil.rmtree(path, ignore_errors=True)
        if not _has_spent(path):
            _create(path, identity, budget)
        if Identity.read(path).task != identity.task:
            raise StorageError(f"another process has started a run in {out}; repeat the command to resume it")
        yield Draft(identity.task, Ledger.open(path / LEDGER), Journal(path / WORK), path, out)


def check_destination(out: Path, *, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    copied = all((out / name).is_file() for name in (SETTINGS, LEDGER))
    if not copied and not (out / _LOCK).exists():
        raise StorageError(f"{out} exists and is not a run folder; choose another --out")
    if (out / RESULT).exists() and not overwrite:
        raise StorageError(f"{out} already holds a run; choose another --out, or pass --overwrite")


def _place(out: Path) -> Path:
    return out / _NEXT if (out / RESULT).exists() or (out / _NEXT).exists() else out


def _has_spent(path: Path) -> bool:
    """Whether a draft may have released anything. One that has not can simply be made again."""
    if not (path / LEDGER).exists():
        return (path / SETTINGS).exists()
    try:
        return bool(Ledger.open(path / LEDGER).charges)
    except StorageError:
        return True


def _create(path: Path, identity: Identity, budget: Budget) -> None:
    for name in (SETTINGS, LEDGER):
        (path / name).unlink(missing_ok=True)
    shutil.rmtree(path / WORK, ignore_errors=True)
    (path / WORK).mkdir(parents=True)
    write_json(path / _IDENTITY, identity.model_dump(), secret=True)
    Ledger.create(budget, path / LEDGER)
    write_json(path / SETTINGS, identity.settings)


@contextmanager
def _only_trainer(path: Path) -> Iterator[None]:
    """Two processes on one draft would each release the same round."""
    lock = FileLock(path / _LOCK, blocking=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise StorageError(f"another process is training in {path}") from error
    except OSError as error:
        raise StorageError(f"cannot write in {path}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()
