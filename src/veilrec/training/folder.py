"""Who may read an output folder, who may work in it, and which files a command may replace."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from veilrec import plugins
from veilrec.errors import StorageError
from veilrec.storage import Migrations, read_json
from veilrec.training.run import AUDITS, CATALOGUE, EVIDENCE, EXPORT, LEDGER, MODEL, RESULT, SETTINGS

LOCK = ".training.lock"
# Holds the noisy sums so far, and goes when the run is finished.
WORK = "unfinished"
# Where the successor of an overwritten run is made, so that the old one stays whole until then.
NEXT = "replacement"
# In the order of writing.
RUN_FILES = (LEDGER, SETTINGS, MODEL, CATALOGUE, RESULT)
AUDIT_FILES = (*AUDITS, *AUDITS.values())
# Any two of these mark the folder of a party or a federation.
_PARTY_FILES = ("keys.json", "card.json", "tls.pem", "federation.json", "enrolment.json")


def make_private(folder: Path) -> None:
    """Make a folder that its owner alone can read. It must be new, empty or veilrec's own."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Another account's folder, such as a mounted volume, cannot be closed. Exact figures have modes too.
    with suppress(PermissionError):
        folder.chmod(folder.stat().st_mode & 0o7700)


@contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """One training or audit at a time. Two could release a round twice, or mix two runs' files."""
    lock = FileLock(folder / LOCK, blocking=wait)
    try:
        make_private(folder)
        lock.acquire()
    except Timeout as error:
        raise StorageError(f"another process is training or auditing in {folder}") from error
    except OSError as error:
        raise StorageError(f"cannot write in {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def stored_json(path: Path, migrations: Migrations = ()) -> dict[str, Any]:
    """Empty if the file is missing or not veilrec's."""
    with suppress(StorageError):
        return read_json(path, migrations)
    return {}


def inputs_of(settings: BaseModel, *others: object) -> list[object]:
    """All that a call was given, some of which names files."""
    return [*others, *(getattr(settings, name) for name in settings.model_fields_set)]


def check_new_file(
    path: Path, inputs: Iterable[object], *, overwrite: bool, own: bool = False, option: str = "--out"
) -> None:
    """For before the work, which a bad --out would otherwise waste."""
    check_output(path, inputs, overwrite=overwrite, own=own, option=option)
    if not path.parent.is_dir():
        raise StorageError(f"cannot write {path}: there is no folder {path.parent}")


def check_output(
    path: Path, inputs: Iterable[object] = (), *, overwrite: bool, own: bool = False, option: str = "--out"
) -> None:
    """Refuse an `--out` file that would lose something. `own` says that the same command wrote it.

    `inputs` is whatever the command was given. Its paths count.
    """
    if path.is_dir():
        raise StorageError(f"{path} is a folder; {option} must name a file")
    real = path.resolve()
    if not own and (folder := _holder(real)):
        raise StorageError(f"{path} belongs to the run or party in {folder}; choose another {option}")
    if not path.exists():
        return
    for given in (*inputs, *(plugin.path for plugin in plugins.loaded())):
        if isinstance(given, str | Path) and _reads(Path(given).expanduser(), real, own=own):
            raise StorageError(f"{option} would replace the input {path}; choose another file")
    if not (own or overwrite):
        raise StorageError(f"{path} exists; choose another {option}, or pass --overwrite")


def _reads(given: Path, output: Path, *, own: bool) -> bool:
    # Path.exists raises on text that is too long for a name.
    if not os.path.exists(given):  # noqa: PTH110
        return False
    return given.samefile(output) or (not own and given.samefile(output.parent))


def _holder(path: Path) -> Path | None:
    """The folder of the run, export or party whose file this is."""
    for folder in path.parents[:3]:
        name = path.relative_to(folder).parts[0].lower()
        if path.exists() and sum((folder / own).exists() for own in _PARTY_FILES) > 1:
            return folder
        is_run = (folder / LOCK).exists() or all((folder / own).exists() for own in (LEDGER, SETTINGS))
        if is_run and name in (*RUN_FILES, *AUDIT_FILES, EVIDENCE, WORK, NEXT, LOCK):
            return folder
        if name in (EXPORT, MODEL, CATALOGUE) and (folder / EXPORT).exists() and (folder / MODEL).exists():
            return folder
    return None
