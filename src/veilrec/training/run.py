"""A trained model with its catalogue, ledger and result. It holds no per-user value."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from veilrec.data.dataset import Catalogue
from veilrec.errors import StorageError
from veilrec.models.base import Model
from veilrec.models.registry import restore
from veilrec.privacy.guarantee import spending
from veilrec.privacy.ledger import Ledger
from veilrec.screen import visible
from veilrec.storage import checksum, read_arrays, read_json, write_arrays, write_json
from veilrec.training.summary import summary

RESULT, SETTINGS, LEDGER = "result.json", "settings.json", "ledger.json"
MODEL, CATALOGUE = "model.safetensors", "catalogue.json"
EVIDENCE = "evidence.safetensors"
AUDIT, REPORT, EXPORT = "audit.json", "report.html", "export.json"
# An exact audit goes beside a private one, which was paid for.
EXACT_AUDIT = "exact-audit.json"
AUDITS = {AUDIT: REPORT, EXACT_AUDIT: "exact-report.html"}


class Guarantee(TypedDict):
    """`epsilon` is the text "inf" if no noise was added. `void` says why a run is not `private`."""

    epsilon: float | Any
    delta: float
    releases: list[dict[str, Any]]
    unit: str
    adjacency: str
    trust: str
    catalogue: str
    public: str
    noise_source: Literal["secure", "seeded", "none"]
    private: bool
    void: NotRequired[str]


class RunResult(TypedDict, total=False):
    """`guarantee`, `held_back` and `model` are an export's. It has no figures from users' data."""

    veilrec: str
    settings: dict[str, Any]
    data: dict[str, Any]
    federation: dict[str, Any]
    choices: dict[str, Any]
    notes: list[str]
    metrics: dict[str, Any]
    privacy: Guarantee
    defence: dict[str, Any]
    cost: dict[str, float]
    attack: dict[str, Any]
    audits: list[dict[str, Any]]
    files: dict[str, str]
    guarantee: str
    held_back: str | None
    model: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Run:
    """`result` is what `result.json` or `export.json` holds. `path` is None for a run that was not stored."""

    model: Model = field(repr=False)
    catalogue: Catalogue = field(repr=False)
    ledger: Ledger = field(repr=False)
    result: RunResult = field(repr=False)
    path: Path | None = None

    def __str__(self) -> str:
        return visible(summary(self.result))

    @property
    def is_export(self) -> bool:
        return "model" in self.result

    @classmethod
    def open(cls, folder: str | Path) -> "Run":
        """A run folder or an export."""
        path = Path(folder)
        if (path / EXPORT).is_file() and not (path / LEDGER).exists():
            from veilrec.training.export import read_export

            return read_export(path)
        if not (path / RESULT).is_file():
            if (path / SETTINGS).is_file():
                raise StorageError(f"the run in {path} is unfinished; repeat its command to resume it")
            raise StorageError(f"{path} is not a run folder: it has no {RESULT}")
        result: Any = read_json(path / RESULT)
        try:
            # This reads every part that a command shows.
            summary(result)
            check_files(path, result["files"], RESULT)
            stated = sum(release["steps"] for release in result["privacy"]["releases"])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise StorageError(f"{path / RESULT} is damaged: a part is missing or wrong ({error})") from error
        ledger = Ledger.open(path / LEDGER)
        if sum(release.steps for release in ledger.releases) > stated:
            # An audit was cut short. The ledger has what it spent.
            result["privacy"] |= spending(ledger)
        return cls(restore(read_arrays(path / MODEL)), Catalogue.read(path / CATALOGUE), ledger, result, path)

    def refreshed(self) -> "Run":
        """This run, brought up to date with its folder, which audits may have charged."""
        if self.path is not None:
            stored = self.open(self.path)
            if stored.result["files"] != self.result["files"]:
                raise StorageError(f"{self.path} now holds another run; load it again")
            self.result.update(stored.result)
            self.ledger.charges = stored.ledger.charges
        return self

    def evidence(self) -> dict[str, Any] | None:
        """What a later job adds to. Only a deployment's runs keep any."""
        if self.path is None or EVIDENCE not in self.result["files"]:
            return None
        if checksum(self.path / EVIDENCE) != self.result["files"][EVIDENCE]:
            raise StorageError(f"{self.path / EVIDENCE} is damaged: its checksum is not the one in {RESULT}")
        return read_arrays(self.path / EVIDENCE)

    def write(self, path: Path, evidence: dict[str, Any] | None = None) -> None:
        """The result goes last: a folder that has one is whole."""
        write_arrays(path / MODEL, self.model.state())
        self.catalogue.write(path / CATALOGUE)
        checksums = {name: checksum(path / name) for name in (MODEL, CATALOGUE)}
        if evidence:
            write_arrays(path / EVIDENCE, evidence)
            checksums[EVIDENCE] = checksum(path / EVIDENCE)
        write_json(path / RESULT, {**self.result, "files": checksums}, secret=True)


def check_files(path: Path, checksums: dict[str, str], listed_in: str) -> None:
    for name in (MODEL, CATALOGUE):
        if checksum(path / name) != checksums[name]:
            raise StorageError(f"{path / name} is damaged: its checksum is not the one in {listed_in}")
