"""One party's folder: its keys, the federation that it has pinned, its ledger and its log."""

import contextlib
import datetime
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from veilrec.errors import SettingsError, StorageError
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger
from veilrec.protocol.federation import FEDERATION, Federation
from veilrec.protocol.keys import CARD, ENROLMENT, KEYS, TLS, Card, Document, Enrolled, Keys


class Events:
    """An aggregator logs only what is public: ids, counts and budgets. A device's log stays with it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __call__(self, event: str, **fields: Any) -> None:
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"time": time, "event": event, **fields}) + "\n"
        with self._path.open("a") as file:
            file.write(line)
        sys.stderr.write(line)

    def read(self, *names: str) -> list[dict[str, Any]]:
        """The events with these names, or all. A line that a crash cut short is skipped."""
        entries = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if (entry := json.loads(line))["event"] in names or not names:
                    entries.append(entry)
        return entries


_PIN, _LEDGER = "pin.json", "ledger.json"


class _Pin(Document):
    federation: str


class PartyFolder:
    """Opening a folder for the first time pins its federation file and starts its ledger."""

    def __init__(self, path: Path, *roles: str) -> None:
        if not (path / KEYS).exists():
            inside = sorted(str(keys.parent) for keys in path.glob(f"*/{KEYS}"))
            fix = (
                f"give one inside it, such as {inside[-1]}" if inside else "`veilrec deploy init` makes them"
            )
            raise StorageError(f"{path} is not a party's folder; {fix}")
        if not (path / FEDERATION).exists():
            raise StorageError(f"{path} has no {FEDERATION}; copy it from the folder that init made")
        self.path, self.tls = path, path / TLS
        self.keys, self.federation = Keys.read(path / KEYS), Federation.read(path / FEDERATION)
        if roles and self.role not in roles:
            raise SettingsError(
                f"{path} is the folder of a {self.role}, and this needs a {' or '.join(roles)}"
            )
        if self.keys.role == "aggregator" and self.card not in self.federation.aggregators:
            raise StorageError(f"{path / FEDERATION} does not list {path / CARD}")
        self.fingerprint = self.federation.fingerprint
        self._pin()
        self.ledger, self.log = self._ledger(), Events(path / "events.jsonl")
        self._enrolment: tuple[object, Enrolled] | None = None

    @property
    def role(self) -> str:
        if self.keys.role != "aggregator":
            return self.keys.role
        return "key-holder" if self.federation.protocol.aggregation == "ckks" else "helper"

    @property
    def card(self) -> Card:
        return self.federation.server if self.keys.role == "server" else Card.read(self.path / CARD)

    def enrolment(self) -> Enrolled:
        """Read again whenever the file has changed, so that a revocation needs no restart.

        A running party keeps the list that it has while the file is unreadable, as it is during a copy.
        """
        path, version = self.path / ENROLMENT, None
        with suppress(OSError):
            status = path.stat()
            version = status.st_ino, status.st_mtime_ns, status.st_size
        if self._enrolment is None:
            self._enrolment = version, self.federation.enrolment(path)
        elif self._enrolment[0] != version:
            try:
                self._enrolment = version, self.federation.enrolment(path)
                self.log("enrolment", nodes=len(self._enrolment[1].active))
            except StorageError as error:
                self._enrolment = version, self._enrolment[1]
                self.log("failed", reason=str(error))
        return self._enrolment[1]

    def journal(self, name: str) -> Journal:
        (self.path / name).mkdir(mode=0o700, exist_ok=True)
        return Journal(self.path / name)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Two processes on one folder could each answer the same round."""
        lock = FileLock(self.path / "running.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise StorageError(f"a {self.role} is already running in {self.path}") from error
        try:
            self.ledger = self._ledger()
            yield
        finally:
            lock.release()

    def _ledger(self) -> Ledger:
        """A folder can come from the server's operator, and the fingerprint does not cover its ledger."""
        ledger = Ledger.open(self.path / _LEDGER)
        if ledger.budget != self.federation.budget:
            raise StorageError(
                f"{self.path / _LEDGER} has another budget than {FEDERATION}; do not trust this folder"
            )
        return ledger

    def _pin(self) -> None:
        pin, own = self.path / _PIN, _Pin(federation=self.fingerprint)
        if not pin.exists():
            if not (self.path / _LEDGER).exists():
                Ledger.create(self.federation.budget, self.path / _LEDGER)
            own.write(pin)
        if _Pin.read(pin) != own:
            raise StorageError(f"{self.path / FEDERATION} is not the file that this party pinned; restore it")
