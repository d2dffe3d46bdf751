"""Files that are either whole or absent, and that carry a format version."""

import errno
import hashlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from veilrec.errors import StorageError

MAX_STORED_BYTES = 2**30
_ARRAY = "$array"

Migrations = Sequence[Callable[[dict[str, Any]], dict[str, Any]]]
"""For one kind of file: what turns format 1 into 2, then 2 into 3, and so on."""


def write_atomically(path: Path, content: bytes, *, secret: bool = False) -> None:
    """Replace `path` durably. After a crash or on a full disk, the old content is still there."""
    draft = None
    try:
        handle, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        draft = Path(name)
        with os.fdopen(handle, "wb") as file:
            file.write(content)
            file.flush()
            _sync(file.fileno())
        if sys.platform == "win32":
            _replace_when_closed(draft, path)
        else:
            if not secret:
                draft.chmod(path.parent.stat().st_mode & 0o644)
            draft.replace(path)
            _sync_folder(path.parent)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if draft:
            draft.unlink(missing_ok=True)


def write_json(path: Path, fields: Mapping[str, Any], *, secret: bool = False, version: int = 1) -> None:
    text = json.dumps({"format": version, **fields}, indent=1, allow_nan=False)
    _write(path, f"{text}\n".encode(), secret)


def read_json(path: Path, migrations: Migrations = ()) -> dict[str, Any]:
    return _read(path, json.loads, migrations)


def pack_arrays(values: Mapping[str, Any]) -> bytes:
    """Arrays and JSON values, in dicts of any depth, as one safetensors blob."""
    arrays: dict[str, np.ndarray] = {}

    def reference(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"cannot store a {type(value).__name__}")
        name = str(len(arrays))
        arrays[name] = np.asarray(value, order="C")
        return {_ARRAY: name}

    fields = json.dumps(values, default=reference).encode()
    return safetensors.numpy.save({**arrays, "json": np.frombuffer(fields, np.uint8)})


def unpack_arrays(blob: bytes) -> dict[str, Any]:
    """The inverse of `pack_arrays`, with lists for tuples. Raises ValueError for anything else."""
    try:
        arrays = safetensors.numpy.load(blob)
        text = arrays["json"].tobytes()
        return {
            **json.loads(text, object_hook=lambda entry: arrays[entry[_ARRAY]] if _ARRAY in entry else entry)
        }
    except (safetensors.SafetensorError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"not a veilrec array file ({error})") from error


def write_arrays(path: Path, values: Mapping[str, Any], *, secret: bool = False, version: int = 1) -> None:
    _write(path, pack_arrays({"format": version, **values}), secret)


def read_arrays(path: Path, migrations: Migrations = ()) -> dict[str, Any]:
    return _read(path, unpack_arrays, migrations)


def checksum(path: Path) -> str:
    with _reading(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves the data in the drive's cache. Network file systems offer nothing better.
        with _if_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        with _if_supported():
            _sync(folder)
    finally:
        os.close(folder)


@contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):
            raise


def _replace_when_closed(draft: Path, path: Path) -> None:
    """Windows cannot sync a folder, or replace a file while a reader or a virus scanner has it open."""
    for pause in (0.01, 0.05, 0.25, 1, 2):
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(pause)
    draft.replace(path)


def _write(path: Path, content: bytes, secret: bool) -> None:
    _check_size(path, len(content))
    write_atomically(path, content, secret=secret)


def _read(path: Path, decode: Callable[[bytes], Any], migrations: Migrations) -> dict[str, Any]:
    try:
        with _reading(path) as file:
            fields = decode(file.read())
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{path} is damaged: {error}") from error
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise StorageError(f"{path} is damaged: it has no format version")
    version, newest = fields.pop("format"), len(migrations) + 1
    if not 1 <= version <= newest:
        raise StorageError(f"{path} has format {version}; this veilrec reads format {newest}, so upgrade it")
    try:
        for migrate in migrations[version - 1 :]:
            fields = migrate(fields)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise StorageError(f"{path} is damaged: a part is missing or wrong ({error})") from error
    return fields


@contextmanager
def _reading(path: Path) -> Iterator[BufferedReader]:
    try:
        _check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error


def _check_size(path: Path, size: int) -> None:
    if size > MAX_STORED_BYTES:
        raise StorageError(f"{path} is over the limit of {MAX_STORED_BYTES / 2**30:g} GiB for a stored file")
