"""A run in the making. Killed at any point, it resumes with the same command and pays for nothing twice."""

import hashlib
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from veilrec import plugins
from veilrec.crypto.randomness import Randomness
from veilrec.data.dataset import Catalogue
from veilrec.errors import StorageError
from veilrec.privacy.accounting import Budget
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.rounds import ProtocolTerms, new_task
from veilrec.storage import pack_arrays, read_json, write_atomically, write_json
from veilrec.training.folder import AUDIT_FILES, LOCK, NEXT, RUN_FILES, WORK, locked
from veilrec.training.job import Outcome
from veilrec.training.run import LEDGER, RESULT, SETTINGS, Run

_IDENTITY = f"{WORK}/identity.json"
# What veilrec writes in WORK, and the temporary files of those writes.
_WORK_FILE = re.compile(r"\.?((identity|protocol)\.json|(roster|[0-9a-f]{8,}-\d+)\.safetensors)(\.\w{8})?")
# Format 1 did not record `inputs`, so there are none to compare.
_MIGRATIONS = (lambda fields: fields | {"inputs": {}},)


def digest(*values: Any) -> str:
    """SHA-256 of arrays and JSON values."""
    return hashlib.sha256(pack_arrays({"values": values})).hexdigest()


def plugins_digest() -> str:
    return digest(*sorted({plugin.digest for plugin in plugins.loaded()}))


class Identity(BaseModel):
    """What makes two attempts the same run."""

    settings: dict[str, Any]
    data: str
    inputs: dict[str, str]
    """A digest of each other input's content, under the name that a message gives it."""
    task: str
    split_seed: int

    @classmethod
    def of(
        cls,
        out: Path | None,
        settings: dict[str, Any],
        data: str,
        randomness: Randomness,
        inputs: dict[str, str] | None = None,
    ) -> Self:
        """That of the unfinished run in `out` if it has these settings and inputs, or else a new one."""
        new = cls(
            settings=json.loads(json.dumps(settings)),
            data=data,
            inputs={**(inputs or {}), "plugins": plugins_digest()},
            task=new_task(randomness),
            split_seed=int.from_bytes(randomness.child("split").key()[:6]),
        )
        if out is None or new.obstacle(_place(out)):
            return new
        return cls.read(_place(out))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path / _IDENTITY, _MIGRATIONS))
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
        if stored.data != self.data:
            return "it was started on other data"
        changed = [name for name, value in stored.inputs.items() if self.inputs.get(name) != value]
        return f"it was started with other {changed[0]}" if changed else None


@dataclass(frozen=True)
class UnfinishedRun:
    task: str
    ledger: Ledger
    journal: Journal | None = None
    path: Path | None = None
    folder: Path | None = None
    """Where the run ends up. It is made in `path`, which differs while it replaces another."""

    def finish(
        self, outcome: Outcome, catalogue: Catalogue, protocol: ProtocolTerms, started: float, **parts: Any
    ) -> Run:
        """Assemble the result and store the run. `parts` are its `settings`, its `privacy` and any others."""
        trained = outcome.trained
        result: Any = {
            "veilrec": version("veilrec"),
            "metrics": {},
            **parts,
            "choices": trained.choices,
            "notes": [*trained.notes, *parts.get("notes", ())],
            "defence": outcome.defence(catalogue, protocol),
            "cost": outcome.cost() | {"seconds": round(time.perf_counter() - started, 2)},
        }
        run = Run(trained.model, catalogue, self.ledger, result)
        if self.path is None or self.folder is None:
            return run
        run.write(self.path, trained.evidence if protocol.federation else None)
        if self.path != self.folder:
            for name in (RESULT, *AUDIT_FILES):
                (self.folder / name).unlink(missing_ok=True)
            for name in RUN_FILES:
                write_atomically(self.folder / name, (self.path / name).read_bytes(), secret=True)
            _clear(self.path)
            _remove_if_empty(self.path)
        _clear_work(self.folder)
        return Run.open(self.folder)


@contextmanager
def draft(
    out: Path | None, identity: Identity, budget: Budget, *, overwrite: bool = False
) -> Iterator[UnfinishedRun]:
    """Start a run in `out`, or take up the unfinished one there. With no `out`, nothing is stored."""
    if out is None:
        yield UnfinishedRun(identity.task, Ledger(budget))
        return
    check_destination(out, overwrite=overwrite)
    with locked(out, wait=False):
        check_destination(out, overwrite=overwrite)
        path = _place(out)
        _check_ours(path, out)
        if _has_spent(path) and (obstacle := identity.obstacle(path)):
            if not overwrite:
                raise StorageError(
                    f"cannot resume the run in {out}: {obstacle}; pass --overwrite to start again"
                )
            path = out / NEXT
            _check_ours(path, out)
            _clear(path)
        if not _has_spent(path):
            _create(path, identity, budget)
        if Identity.read(path).task != identity.task:
            raise StorageError(f"another process has started a run in {out}; repeat the command to resume it")
        yield UnfinishedRun(identity.task, Ledger.open(path / LEDGER), Journal(path / WORK), path, out)


def check_destination(out: Path, *, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    copied = all((out / name).is_file() for name in (SETTINGS, LEDGER))
    if not copied and not (out / LOCK).exists():
        raise StorageError(f"{out} exists and is not a run folder; choose another --out")
    if (out / RESULT).exists() and not overwrite:
        raise StorageError(f"{out} already holds a run; choose another --out, or pass --overwrite")


def _place(out: Path) -> Path:
    return out / NEXT if (out / RESULT).exists() or _is_successor(out / NEXT) else out


def _is_successor(path: Path) -> bool:
    """A folder with a lock of its own is a run that the user put there."""
    return (path / _IDENTITY).exists() and not (path / LOCK).exists()


def _check_ours(path: Path, out: Path) -> None:
    taken = [path / name for name in RUN_FILES if (path / name).exists()]
    if path != out and taken and not _is_successor(path):
        raise StorageError(f"{taken[0]} is in the way of the new run; rename the folder {path}")


def _has_spent(path: Path) -> bool:
    """Whether a draft may have released anything. One that has not can simply be made again."""
    if not (path / LEDGER).exists():
        return (path / SETTINGS).exists()
    try:
        return bool(Ledger.open(path / LEDGER).charges)
    except StorageError:
        return True


def _create(path: Path, identity: Identity, budget: Budget) -> None:
    _clear(path)
    (path / WORK).mkdir(mode=0o700, parents=True, exist_ok=True)
    write_json(path / _IDENTITY, identity.model_dump(), secret=True, version=len(_MIGRATIONS) + 1)
    Ledger.create(budget, path / LEDGER)
    write_json(path / SETTINGS, identity.settings, secret=True)


def _clear(path: Path) -> None:
    """Delete a draft's own files, and no others. Its identity, which shows whose they are, goes last."""
    for name in (*RUN_FILES, f"{LEDGER}.lock"):
        (path / name).unlink(missing_ok=True)
    _clear_work(path)


def _clear_work(path: Path) -> None:
    for file in (path / WORK).glob("*"):
        if _WORK_FILE.fullmatch(file.name):
            file.unlink()
    _remove_if_empty(path / WORK)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
