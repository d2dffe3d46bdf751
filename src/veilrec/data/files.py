"""From a path to its text, unpacked, within the size limit."""

import bz2
import codecs
import gzip
import lzma
import os
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import webencodings

from veilrec.data import limits
from veilrec.data.options import FRAME_PREFIX
from veilrec.errors import DataError

# A zip archive is read in place, as a folder.
Location = Path | zipfile.Path

UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON_LINES = (".jsonl", ".ndjson", ".json")
PARQUET = (".parquet", ".pq")
UNSUPPORTED = (".numbers", ".tar", ".tgz", ".zst", ".7z", ".npz", ".npy", ".mat", ".pkl", ".feather")


@contextmanager
def reading(path: Location) -> Iterator[None]:
    """Turn what the file system and the unpackers raise into one line."""
    try:
        yield
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def locate(source: str | os.PathLike[str] | zipfile.Path) -> Location:
    """The file or folder meant, looking inside an archive and any lone folder or file that it wraps."""
    if isinstance(source, zipfile.Path):
        return source
    if not os.fspath(source):
        raise DataError("the path is empty; name a file or folder")
    if os.fspath(source).startswith(FRAME_PREFIX):
        raise DataError("a table of this run was a data frame, which is not stored; give it again")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for a name such as ~x.csv)
    with reading(path):
        if not path.exists():
            raise DataError(f"{path} does not exist")
        if path.suffix.lower() != ".zip" or path.is_dir():
            return path
        inside: Location = zipfile.Path(path)
        while inside.is_dir() and len(entries := contents(inside)) == 1:
            (inside,) = entries.values()
        return inside


def contents(folder: Location) -> dict[str, Location]:
    with reading(folder):
        return {entry.name: entry for entry in folder.iterdir() if not entry.name.startswith((".", "__"))}


def plain_name(path: Location) -> str:
    """The file's name in lower case, less any suffix for compression."""
    name = Path(path.name.lower())
    return name.stem if name.suffix in UNPACKERS else name.name


def read_bytes(path: Location) -> bytes:
    if plain_name(path).endswith(UNSUPPORTED):
        raise DataError(f"{path} is in a format that is not supported; save it as CSV or Parquet")
    with reading(path):
        # A first pass keeps nothing, so that too much is refused in constant memory. A pipe allows only one.
        if path.is_file():
            deque(_chunks(path), maxlen=0)
        return b"".join(_chunks(path))


def _chunks(path: Location) -> Iterator[bytes]:
    stored = path.stat().st_size if isinstance(path, Path) else path.root.getinfo(path.at).file_size
    limits.check_bytes(str(path), stored)
    unpack = UNPACKERS.get(Path(path.name).suffix.lower(), nullcontext)
    is_text, size, lines = not plain_name(path).endswith(PARQUET + WORKBOOKS), 0, 0
    with path.open("rb") as file, unpack(file) as stream:
        while chunk := stream.read(limits.MAX_LINE_BYTES + 1):
            size += len(chunk)
            limits.check_bytes(str(path), size)
            if is_text:
                ends = chunk.count(b"\n") or chunk.count(b"\r")
                if not ends and len(chunk) > limits.MAX_LINE_BYTES:
                    raise limits.long_line(str(path), lines + 1)
                lines += ends
                limits.check_size(str(path), rows=lines)
            yield chunk


def read_text(path: Location, encoding: str) -> str:
    """The text in `encoding`, or in the one that a byte-order mark declares."""
    try:
        codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
        text: str = webencodings.decode(read_bytes(path), codec, errors="strict")[0]
    except LookupError as error:
        raise DataError(f"unknown encoding {encoding!r}; usual ones are cp1252 and utf-16-le") from error
    except ValueError as error:
        raise DataError(
            f"{path} is not {encoding} text; save it as UTF-8 ('CSV UTF-8' in Excel), or name its encoding, "
            "such as --encoding cp1252 for Windows or latin-1 files"
        ) from error
    if "\0" in text:
        raise DataError(f"{path} holds NUL bytes, so it is not text; for UTF-16, give --encoding utf-16-le")
    return text
