"""One party's folder: its keys, the terms that it has pinned and taken since, its ledger and its log."""

import contextlib
import datetime
import itertools
import json
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from veilrec.errors import RefusedError, SettingsError, StorageError
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger
from veilrec.protocol.federation import FEDERATION, Federation
from veilrec.protocol.keys import CARD, ENROLMENT, KEYS, TLS, Card, Document, Enrolled, Keys, sign_as
from veilrec.protocol.updates import CatalogueChange, Chain, Terms
from veilrec.storage import write_atomically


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


PIN, LEDGER, UPDATES = "pin.json", "ledger.json", "updates.json"
NEXT_KEYS = "next-keys"
"""Keys that wait for the update that names them."""
RESTORED = "restored.json"
"""Marks an old copy, which cannot know what it has answered since."""


class _Pin(Document):
    federation: str


def settle(path: Path, terms: Terms, vouched: str | None = None) -> Federation:
    """Give a new party's folder its terms. It is not a party's until it has keys too."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if others := {own.name for own in path.glob("[!.]*")} - {FEDERATION, UPDATES, RESTORED, KEYS, TLS, CARD}:
        raise StorageError(f"{path} is in use, and holds {min(others)}; choose a new folder")
    path.chmod(0o700)
    chain = Chain().extended(terms, vouched)
    write_atomically(path / FEDERATION, (terms.federation or "").encode())
    federation = chain.applied_to(Federation.read(path / FEDERATION))
    if vouched and vouched not in (federation.fingerprint, *(own.digest for own in chain.updates)):
        raise RefusedError("the server's terms are older than the invitation's, or are others")
    chain.write(path / UPDATES)
    return federation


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
        self._first, self._changing = Federation.read(path / FEDERATION), FileLock(path / "updates.lock")
        self.fingerprint, self.log = self._first.fingerprint, Events(path / "events.jsonl")
        self.reload()
        if roles and self.role not in roles:
            raise SettingsError(
                f"{path} is the folder of a {self.role}, and this needs a {' or '.join(roles)}"
            )
        if (
            self.keys.role == "aggregator"
            and self.card not in self.federation.parties + self.federation.former
        ):
            raise StorageError(f"{path / FEDERATION} does not list {path / CARD}")
        self._pin()
        self.ledger = self._ledger()
        if self.keys.role == "client" and self.is_restored:
            self.ledger.forfeit(self.federation.period_of(time.time()))
            (path / RESTORED).unlink(missing_ok=True)
        self._enrolment: tuple[object, Enrolled] | None = None

    @property
    def role(self) -> str:
        if self.keys.role != "aggregator":
            return self.keys.role
        return "key-holder" if self.federation.protocol.aggregation == "ckks" else "helper"

    @property
    def card(self) -> Card:
        return self.federation.server if self.keys.role == "server" else Card.read(self.path / CARD)

    @property
    def record(self) -> bytes | None:
        return self.keys.record or None

    @property
    def catalogue_sizes(self) -> set[int]:
        """Of every version."""
        changes = (update.change.what for update in self.chain.updates)
        added = (len(own.added) for own in changes if isinstance(own, CatalogueChange))
        return set(itertools.accumulate(added, initial=len(self._first.items)))

    @property
    def unit(self) -> str:
        """What this party's epsilon is for, in sentences."""
        days, forfeited = self.federation.protocol.period_days, self.ledger.forfeited
        what = f"likes in one period of {days:g} days, and their periods add up" if days else "whole history"
        text = (
            f"Epsilon is for one user's {what}. A device's ledger keeps the count, so a second device, "
            "or a reinstall without the saved identity, has a budget of its own, which adds to this one."
        )
        if self.ledger.has_gaps:
            return f"{text} Rounds since a backup are unknown, so epsilon is the most that any device allows."
        if forfeited is None:
            return text
        lost = f"up to period {forfeited + 1}" if days else "for good"
        return f"{text} This device was restored, so its budget counts as spent {lost}."

    @property
    def is_restored(self) -> bool:
        return (self.path / RESTORED).exists()

    def sign(self, message: bytes) -> bytes:
        return sign_as(self.tls, message)

    def replace_keys(self, keys: Keys) -> None:
        keys.write(self.path / KEYS, secret=True)
        self.keys = keys

    def has(self, head: str) -> bool:
        return head == self.fingerprint or any(update.digest == head for update in self.chain.updates)

    def terms(self, since: int | None = None) -> bytes:
        """The updates after a version, or all of them with the federation file. They are public."""
        text = (self.path / FEDERATION).read_bytes().decode() if since is None else None
        since = min(max(since or 0, 0), self.federation.version)
        return (
            Terms(federation=text, since=since, updates=self.chain.updates[since:]).model_dump_json().encode()
        )

    def update(self, terms: bytes) -> bool:
        """Take a peer's `terms`, if all who must have signed them. Returns whether anything changed."""
        given = Terms.parse(terms)
        # A running helper would answer under its old challenge key, and after a restart under the new.
        if self.role != "client" and self.preview(given).keyed_at != self.federation.keyed_at:
            raise RefusedError(
                f"the keys have changed; stop this {self.role}, and run `veilrec deploy accept`"
            )
        return self.take(given)

    def preview(self, terms: Terms, vouched: str | None = None) -> Federation:
        """What `take` would give."""
        return self.chain.extended(terms, vouched).applied_to(self._first)

    def take(self, terms: Terms, vouched: str | None = None) -> bool:
        """`vouched` is a digest that this party's owner trusts, and must never come from a peer."""
        before = self.federation.head
        with self._changing:
            stored = self._stored_chain()
            chain = stored.extended(terms, vouched)
            if len(chain.updates) > len(stored.updates):
                federation = chain.applied_to(self._first)
                chain.write(self.path / UPDATES)
                self.log("updated", version=federation.version, head=federation.head)
            if len(chain.updates) != len(self.chain.updates):
                self.reload()
        return self.federation.head != before

    def reload(self) -> None:
        """Take up the terms and keys that another process has stored."""
        self.chain = self._stored_chain()
        try:
            self.federation = self.chain.applied_to(self._first)
        except RefusedError as error:
            raise StorageError(f"{self.path / UPDATES} is damaged: {error}") from error
        if (self.path / NEXT_KEYS).exists():
            self._promote()
        self.keys = Keys.read(self.path / KEYS)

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
        """Entered by whatever answers rounds."""
        with self.alone():
            if self.is_restored:
                raise StorageError(
                    f"{self.path} was restored, and answers no round until its keys have changed; "
                    "see `veilrec deploy propose`"
                )
            if self.keys.role == "aggregator" and self.card not in self.federation.aggregators:
                raise StorageError(f"the {self.role} in {self.path} has been replaced; delete its folder")
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Two processes on one folder could each answer the same round."""
        lock = FileLock(self.path / "running.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise StorageError(f"a {self.role} is already running in {self.path}") from error
        try:
            self.take(Terms())
            self.keys, self.ledger = Keys.read(self.path / KEYS), self._ledger()
            yield
        finally:
            lock.release()

    def _stored_chain(self) -> Chain:
        return Chain.read(self.path / UPDATES) if (self.path / UPDATES).exists() else Chain()

    def _promote(self) -> None:
        """Once the terms name the next keys, they replace the old. A crash halfway only repeats this."""
        waiting = self.path / NEXT_KEYS
        with self._changing:
            if (waiting / CARD).exists() and Card.read(waiting / CARD) in self.federation.parties:
                for name in (KEYS, TLS, CARD):
                    write_atomically(self.path / name, (waiting / name).read_bytes(), secret=name != CARD)
                (self.path / RESTORED).unlink(missing_ok=True)
                (waiting / CARD).unlink()
                shutil.rmtree(waiting)

    def _ledger(self) -> Ledger:
        """A folder can come from the server's operator, and the fingerprint does not cover its ledger."""
        ledger = Ledger.open(self.path / LEDGER)
        if ledger.budget != self.federation.budget:
            raise StorageError(
                f"{self.path / LEDGER} has another budget than {FEDERATION}; do not trust this folder"
            )
        return ledger

    def _pin(self) -> None:
        pin, own = self.path / PIN, _Pin(federation=self.fingerprint)
        if not pin.exists():
            if not (self.path / LEDGER).exists():
                Ledger.create(self.federation.budget, self.path / LEDGER)
            own.write(pin)
        if _Pin.read(pin) != own:
            raise StorageError(f"{self.path / FEDERATION} is not the file that this party pinned; restore it")
