"""Files that are either whole or absent, and that carry a format version."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from veilrec.errors import StorageError

FORMAT = 1
_ARRAY = "$array"


def write_atomically(path: Path, content: bytes, *, secret: bool = False) -> None:
    """Replace `path` durably. After a crash or on a full disk, the old content is still there."""
    draft = None
    try:
        handle, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        draft = Path(name)
        with os.fdopen(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if not secret:
            draft.chmod(path.parent.stat().st_mode & 0o644)
        draft.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if draft:
            draft.unlink(missing_ok=True)


def write_json(path: Path, fields: Mapping[str, Any], *, secret: bool = False) -> None:
    text = json.dumps({"format": FORMAT, **fields}, indent=1, allow_nan=False)
    write_atomically(path, f"{text}\n".encode(), secret=secret)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _without_format(path, json.loads(path.read_bytes()))
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StorageError(f"{path} is damaged: {error}") from error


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


def write_arrays(path: Path, values: Mapping[str, Any], *, secret: bool = False) -> None:
    write_atomically(path, pack_arrays({"format": FORMAT, **values}), secret=secret)


def read_arrays(path: Path) -> dict[str, Any]:
    try:
        return _without_format(path, unpack_arrays(path.read_bytes()))
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StorageError(f"{path} is damaged: {error}") from error


def _without_format(path: Path, fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise ValueError("it has no format version")
    if (version := fields.pop("format")) != FORMAT:
        raise StorageError(f"{path} has format {version}; this veilrec reads format {FORMAT}, so upgrade it")
    return fields
