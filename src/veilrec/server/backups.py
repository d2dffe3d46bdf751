"""Copies of a party's folder that cannot answer anything twice, however old they are.

A copy cannot know what has been spent since it was made, and could not believe the server about it. So an
aggregator's copy lacks the keys that open reports, and a device's counts its budget as spent.
"""

import io
import shutil
import sqlite3
import tempfile
import zipfile
import zlib
from contextlib import closing
from pathlib import Path

from veilrec.client.store import Outbox
from veilrec.crypto.randomness import Randomness
from veilrec.errors import StorageError
from veilrec.protocol.folder import NEXT_KEYS, RESTORED, PartyFolder
from veilrec.protocol.keys import KEYS, Keys, new_folder
from veilrec.server.changes import next_card
from veilrec.storage import write_atomically, write_json

_OF_OPEN_ROUNDS = "rounds", "outbox", NEXT_KEYS
_LEFT_OUT = shutil.ignore_patterns(*_OF_OPEN_ROUNDS, "downloads", ".*", "*.lock", "*-wal", "*-shm")
_ROUND_SECRETS = {"server": ["verify"], "aggregator": ["sealing", "signing"], "client": []}


def backup(folder: PartyFolder, out: Path) -> None:
    """The party may be running."""
    if out.exists() and not _is_backup(out):
        raise StorageError(f"{out} exists and is no backup; choose another --out")
    if out.resolve().is_relative_to(folder.path.resolve()):
        raise StorageError(f"{out} would be lost with {folder.path}; choose an --out elsewhere")
    content = io.BytesIO()
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        copy = shutil.copytree(folder.path, Path(scratch, "copy"), ignore=_LEFT_OUT, copy_function=_copy)
        _mark_as_old(copy)
        # With the keys last, a restore that is cut short leaves no party.
        for path in sorted(copy.rglob("*"), key=lambda path: path == copy / KEYS):
            archive.write(path, path.relative_to(copy))
    write_atomically(out, content.getvalue(), secret=True)


def restore(path: Path, file: Path | None) -> str:
    """From a backup, or without one for a folder that other means have put back. Returns what to do next."""
    if file:
        if not _is_backup(file):
            raise StorageError(f"{file} is no whole backup that `veilrec deploy backup` made")
        new_folder(path)
        with zipfile.ZipFile(file) as archive:
            archive.extractall(path)
        for own in path.rglob("*"):
            own.chmod(0o700 if own.is_dir() else 0o600)
    else:
        with PartyFolder(path).alone():
            _mark_as_old(path)
    folder = PartyFolder(path)
    if folder.role == "client":
        return f"Restored {path}. {folder.unit}"
    step = "Run" if folder.role == "server" else f"Send {next_card(folder)} to the server's operator, for"
    return (
        f"Restored {path}. It answers no round until its keys have changed. {step} `veilrec deploy propose`."
    )


def _mark_as_old(path: Path) -> None:
    """The certificate's key stays, so that the party can sign for its next keys."""
    write_json(path / RESTORED, {})
    keys = Keys.read(path / KEYS)
    useless = {name: Randomness.secure().key() for name in _ROUND_SECRETS[keys.role]}
    keys.model_copy(update=useless).write(path / KEYS, secret=True)
    for name in _OF_OPEN_ROUNDS:
        if (path / name).exists():
            shutil.rmtree(path / name)
    if keys.role == "client":
        Outbox(path).close()


def _copy(source: str, target: str) -> None:
    if source.endswith(".sqlite"):
        with closing(sqlite3.connect(source)) as live, closing(sqlite3.connect(target)) as copy:
            live.backup(copy)
    else:
        shutil.copyfile(source, target)


def _is_backup(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {KEYS, RESTORED} <= set(archive.namelist()) and archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        return False
