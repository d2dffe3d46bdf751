"""A trained model with its catalogue, ledger and result. It holds no per-user value."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from veilrec.data.dataset import Catalogue
from veilrec.errors import StorageError
from veilrec.models.base import Model
from veilrec.models.registry import restore
from veilrec.privacy.ledger import Ledger
from veilrec.runs.summary import summary
from veilrec.storage import checksum, read_arrays, read_json, write_arrays, write_json

RESULT, SETTINGS, LEDGER = "result.json", "settings.json", "ledger.json"
MODEL, CATALOGUE = "model.safetensors", "catalogue.json"
AUDIT, REPORT = "audit.json", "report.html"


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
        try:
            # This reads every part that a command shows.
            summary(result)
            checksums = {name: result["files"][name] for name in (MODEL, CATALOGUE)}
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise StorageError(f"{path / RESULT} is damaged: a part is missing or wrong ({error})") from error
        for name, expected in checksums.items():
            if checksum(path / name) != expected:
                raise StorageError(f"{path / name} is damaged: its checksum is not the one in {RESULT}")
        model, catalogue = restore(read_arrays(path / MODEL)), Catalogue.read(path / CATALOGUE)
        return cls(model, catalogue, Ledger.open(path / LEDGER), result, path)

    def write(self, path: Path) -> None:
        """The result goes last: a folder that has one is whole."""
        write_arrays(path / MODEL, self.model.state())
        self.catalogue.write(path / CATALOGUE)
        checksums = {name: checksum(path / name) for name in (MODEL, CATALOGUE)}
        write_json(path / RESULT, self.result | {"files": checksums})
