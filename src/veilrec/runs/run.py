"""A trained model with its catalogue, ledger and result. It holds no per-user value."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from veilrec.data.dataset import Catalogue
from veilrec.errors import StorageError
from veilrec.models.base import Model
from veilrec.models.registry import restore
from veilrec.privacy.ledger import Ledger
from veilrec.runs.summary import summary
from veilrec.storage import read_arrays, read_json, write_arrays, write_atomically, write_json

RESULT, SETTINGS, LEDGER = "result.json", "settings.json", "ledger.json"
MODEL, CATALOGUE = "model.safetensors", "catalogue.json"
_PARTS = ("settings", "metrics", "cost", "privacy", "files")


@dataclass(frozen=True, eq=False)
class Run:
    """`result` is what `result.json` holds. `path` is None for a run that was not stored."""

    model: Model = field(repr=False)
    catalogue: Catalogue = field(repr=False)
    ledger: Ledger = field(repr=False)
    result: dict[str, Any] = field(repr=False)
    path: Path | None = None

    def __str__(self) -> str:
        return summary(self.result)

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        path = Path(folder)
        if not (path / RESULT).is_file():
            if (path / SETTINGS).is_file():
                raise StorageError(f"the run in {path} is unfinished; repeat its command to resume it")
            raise StorageError(f"{path} is not a run folder: it has no {RESULT}")
        result = read_json(path / RESULT)
        if missing := [part for part in _PARTS if not isinstance(result.get(part), dict)]:
            raise StorageError(f"{path / RESULT} is damaged: it has no {missing[0]}")
        for name in (MODEL, CATALOGUE):
            if _checksum(path / name) != result["files"].get(name):
                raise StorageError(f"{path / name} is damaged: its checksum is not the one in {RESULT}")
        model = restore(read_arrays(path / MODEL))
        catalogue = Catalogue.from_json((path / CATALOGUE).read_bytes())
        return cls(model, catalogue, Ledger.open(path / LEDGER), result, path)

    def write(self, path: Path) -> None:
        """The result goes last: a folder that has one is whole."""
        write_arrays(path / MODEL, self.model.state())
        write_atomically(path / CATALOGUE, self.catalogue.to_json().encode())
        write_json(
            path / RESULT, self.result | {"files": {n: _checksum(path / n) for n in (MODEL, CATALOGUE)}}
        )


def _checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
