"""What a device keeps: its owner's history and attributes, the latest round's reports and the last model."""

import functools
import itertools
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from filelock import FileLock
from pydantic import Field
from scipy.sparse import csr_array

from veilrec.client.screening import Screen
from veilrec.crypto.randomness import SEED_BYTES, Randomness, Stream
from veilrec.data.dataset import Dataset, binary_matrix
from veilrec.errors import DataError, RefusedError, StorageError
from veilrec.models.base import Model
from veilrec.models.registry import restore
from veilrec.privacy.fields import Allowed, Text, array, checked, integers, is_text, require, size
from veilrec.privacy.journal import Journal, as_array
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
from veilrec.protocol.federation import unpack_untrusted
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.keys import Document
from veilrec.protocol.reports import Report
from veilrec.storage import read_arrays, write_arrays, write_json


class _Current(Document):
    migrations = (lambda fields: fields | {"unbound": True},)

    unbound: bool = False
    """The reports name no federation, so no aggregator will sum them."""
    round: str = ""
    request: str = ""


class Outbox:
    """A ledger charges a round once, so each client must answer it once: the same bytes again, or nothing.

    A second answer would carry fresh noise or newer data, and so be a second release.
    """

    def __init__(self, home: Path) -> None:
        self._marker, self._folder = home / "round.json", home / "outbox"
        self._reports = Journal(self._folder)

    def open(self, round_: Round, request: str, ledger: Ledger) -> None:
        """Make `round_` the current one. `request` is a digest of all that it asks."""
        key, current = round_.key, _Current.read(self._marker) if self._marker.exists() else _Current()
        if current.round == key and current.unbound:
            # Reports with no noise of their own are released by the aggregators alone, who do so once.
            if round_.protocol.noise_at != "aggregators" or ledger.leak > ledger.budget.leak_delta:
                raise RefusedError(f"round {key} was answered before an upgrade, and cannot be again")
            self._start(key, request)
        elif current.round == key:
            if current.request != request:
                raise RefusedError(f"round {key} has already been answered, for another query")
        elif key in ledger.charges:
            raise RefusedError(f"round {key} is over, and its reports are gone")
        else:
            self.close()
            self._start(key, request)

    def _start(self, key: str, request: str) -> None:
        if self._folder.exists():
            shutil.rmtree(self._folder)
        self._folder.mkdir(mode=0o700)
        _Current(round=key, request=request).write(self._marker)

    def close(self) -> None:
        _Current().write(self._marker)
        if self._folder.exists():
            shutil.rmtree(self._folder)

    def get(self, client: int) -> Report | None:
        entry = self._reports.get(str(client))
        return Report(client, entry["body"].tobytes(), entry["envelopes"].tobytes()) if entry else None

    def put(self, report: Report) -> None:
        self._reports.put(
            str(report.client), {"body": as_array(report.body), "envelopes": as_array(report.envelopes)}
        )


CONTACT = "last-contact"
"""A file that is touched whenever the server has answered."""


_NOTHING = np.zeros(0, np.int32)


@dataclass
class Person:
    """`items` and `unliked` are ascending positions in the catalogue. `times` follow `items`."""

    place: int
    items: np.ndarray = field(default_factory=lambda: _NOTHING)
    times: np.ndarray = field(default_factory=lambda: np.zeros(0))
    unliked: np.ndarray = field(default_factory=lambda: _NOTHING)
    attributes: dict[str, str] = field(default_factory=dict)

    def add(self, liked: np.ndarray, times: np.ndarray, unliked: np.ndarray) -> None:
        """The newer verdict on an item stands. A like that is repeated has its latest time."""
        items, found = np.unique(np.concatenate([self.items, liked]), return_inverse=True)
        latest, kept = np.full(len(items), np.nan), ~np.isin(items, unliked)
        np.fmax.at(latest, found, np.concatenate([self.times, times]))
        self.items, self.times = items[kept], latest[kept]
        self.unliked = np.union1d(np.setdiff1d(self.unliked, liked), unliked)


@dataclass
class _History:
    people: dict[str, Person] = field(default_factory=dict)
    secret: bytes = field(default=b"", repr=False)
    """Keys each round's shuffle. The node draws it, since whoever enrolled the node has seen its keys."""


_Pair = Annotated[list[Text], Field(min_length=2, max_length=2)]


@dataclass
class _StoredHistory:
    """Compiled loops trust the positions."""

    users: Annotated[list[Annotated[tuple[Text, list[_Pair]], Field(strict=False)]], size("users")]
    places: Annotated[np.ndarray, integers("users")]
    ends: Annotated[np.ndarray, integers("users")]
    items: Annotated[np.ndarray, integers("likes")]
    times: np.ndarray
    unliked_ends: Annotated[np.ndarray, integers("users")]
    unliked: Annotated[np.ndarray, integers("dislikes")]
    secret: Annotated[np.ndarray, array((np.uint8,), "secret")]

    def check_fields(self, allowed: Allowed) -> None:
        for items, ends in ((self.items, self.ends), (self.unliked, self.unliked_ends)):
            require(ends[-1] == len(items) and ends.min() >= 0 and (np.diff(ends) >= 0).all())
            require(((items >= 0) & (items < len(allowed.limits["items"]))).all())
        require(len(np.intersect1d(self.places, np.arange(len(allowed.limits["users"])))) == len(self.places))
        require((self.times.dtype, self.times.shape) == (np.float64, self.items.shape))
        require(len(self.secret) in (0, SEED_BYTES))


class Store:
    """A running client and the owner's commands take turns through `lock`."""

    def __init__(self, home: PartyFolder) -> None:
        self.home, self.outbox = home, Outbox(home.path)
        self.lock = FileLock(home.path / "store.lock")
        self._history = home.path / "personal" / "history.safetensors"
        self._model, self._withdrawal = home.path / "model.safetensors", home.path / "withdrawn.json"
        self._read: tuple[object, Users, bytes] | None = None

    @functools.cached_property
    def screen(self) -> Screen:
        """Made when needed, so that a history can be added or erased without the federation's plugin."""
        return Screen.of(self.home.federation)

    def dataset(self) -> Dataset:
        people = self._stored().people
        data = self._dataset(tuple(people), list(people.values()))
        has_times = any(np.isfinite(person.times).any() for person in people.values())
        return data if has_times else replace(data, times=None)

    def users(self) -> Users:
        """One row for each enrolled place. A place that nobody fills has an empty history."""
        return self._current()[0]

    def places(self, round_: Round) -> np.ndarray:
        """The row of `users` for which each of a host's client ids reports in this round.

        The server can sum any subset of the ids. Shuffled in secret and anew for each round, the others'
        ids have one distribution with or without any user (docs/reference/proofs.md).
        """
        return _shuffled(self.home.keys.users, self._current()[1], round_.digest)

    def add(self, new: Dataset) -> None:
        """Merge `new` into the history. On a device for one user, it is that user's whatever its label."""
        with self.lock:
            history, room = self._stored(), self.home.keys.users
            people = history.people
            names = tuple(people) if room == len(people) == len(new.users) == 1 else new.users
            if (count := len({*people, *names})) > room:
                raise DataError(
                    f"that makes {count:,} users with those stored, and this node is enrolled for {room:,}"
                )
            taken = {person.place for person in people.values()}
            free = (place for place in itertools.count() if place not in taken)
            times = np.full(new.matrix.nnz, np.nan) if new.times is None else new.times
            unliked = csr_array(new.matrix.shape) if new.unliked is None else new.unliked
            for row, name in enumerate(names):
                person = people[name] = people.get(name) or Person(next(free))
                likes, seen = (slice(*own.indptr[row : row + 2]) for own in (new.matrix, unliked))
                person.add(new.matrix.indices[likes], times[likes], unliked.indices[seen])
                stated = {key.lower(): own[row] for key, own in new.user_attributes.items() if own[row]}
                if not all(map(is_text, [name, *stated, *stated.values()])):
                    raise DataError("a user's id or attribute is not UTF-8 text")
                person.attributes |= stated
            if people:
                self._write(history)

    def erase(self, user: str | None = None) -> None:
        """Remove one user or all, with the reports made from their data. The ledger stays as it is."""
        with self.lock:
            history = _History() if user is None else self._stored()
            if user is not None and history.people.pop(user, None) is None:
                raise DataError(f"there is no user {user!r} on this node")
            self.outbox.close()
            if history.people:
                self._write(history)
            # That includes any copy that a crash has left half written.
            for path in self._history.parent.glob("*"):
                if not history.people or path != self._history:
                    path.unlink()

    @property
    def has_model(self) -> bool:
        return self._model.exists()

    def model(self) -> Model:
        if not self.has_model:
            raise StorageError(f"{self.home.path} has no model yet; it arrives when a run finishes")
        state = read_arrays(self._model)
        try:
            self.screen.check_model(state)
        except RefusedError as error:
            raise StorageError(f"{self._model} is damaged: {error}") from error
        return restore(state)

    def keep_model(self, packed: bytes) -> None:
        """A model that cannot rank this catalogue never replaces one that can."""
        state = unpack_untrusted(packed)
        self.screen.check_model(state)
        write_arrays(self._model, state)

    @property
    def is_withdrawn(self) -> bool:
        return self._withdrawal.exists()

    def withdraw(self) -> None:
        with self.lock:
            write_json(self._withdrawal, {})
            self.outbox.close()

    def rejoin(self) -> None:
        self._withdrawal.unlink(missing_ok=True)

    def _dataset(self, names: tuple[str, ...], people: Sequence[Person]) -> Dataset:
        catalogue = self.home.federation.catalogue

        def matrix(rows: list[np.ndarray]) -> csr_array:
            lengths = np.array(list(map(len, rows)), int)
            return binary_matrix(np.concatenate([_NOTHING, *rows]), lengths, len(catalogue))

        columns = dict.fromkeys(name for person in people for name in person.attributes)
        return Dataset(
            names,
            catalogue,
            matrix([person.items for person in people]),
            times=np.concatenate([np.zeros(0), *(person.times for person in people)]),
            user_attributes={name: tuple(p.attributes.get(name, "") for p in people) for name in columns},
            unliked=matrix([person.unliked for person in people]),
        )

    def _current(self) -> tuple[Users, bytes]:
        """The file is read once until it changes, or a server could time that request after request."""
        with self.lock:
            if self._read is None or self._read[0] != self._version():
                history = self._stored()
                if history.people and not history.secret:
                    self._write(history)
                self._read = self._version(), self._enrolled_users(history), history.secret
            return self._read[1:]

    def _version(self) -> tuple[int, int, int] | None:
        stat = self._history.stat() if self._history.exists() else None
        return stat and (stat.st_ino, stat.st_mtime_ns, stat.st_size)

    def _enrolled_users(self, history: _History) -> Users:
        keys = self.home.keys
        names, people = [""] * keys.users, [Person(0)] * keys.users
        for name, person in history.people.items():
            names[person.place], people[person.place] = name, person
        users = Users.from_dataset(self._dataset(tuple(names), people))
        # Devices for one user all call that user the same, and must not all draw alike.
        return users if keys.users > 1 else replace(users, seeds=np.array([keys.first], np.uint64))

    def _stored(self) -> _History:
        if not self._history.exists():
            return _History()
        stored = read_arrays(self._history, [_from_format_1])
        limits = {
            "items": range(len(self.home.federation.items)),
            "users": range(1, self.home.keys.users + 1),
        }
        try:
            checked(_StoredHistory, stored, Allowed(limits))
        except RefusedError as error:
            raise StorageError(
                f"{self._history} is damaged; `veilrec deploy erase --all` clears it"
            ) from error
        items, times = (np.split(stored[name], stored["ends"][:-1]) for name in ("items", "times"))
        unliked = np.split(stored["unliked"], stored["unliked_ends"][:-1])
        rows = zip(stored["users"], stored["places"].tolist(), items, times, unliked, strict=True)
        people = {name: Person(at, own, when, seen, dict(more)) for (name, more), at, own, when, seen in rows}
        return _History(people, stored["secret"].tobytes())

    def _write(self, history: _History) -> None:
        history.secret = history.secret or Randomness.secure().key()
        people = history.people.values()
        fields = {
            "users": [(name, list(person.attributes.items())) for name, person in history.people.items()],
            "places": np.array([person.place for person in people]),
            "ends": np.cumsum([len(person.items) for person in people]),
            "items": np.concatenate([person.items for person in people]),
            "times": np.concatenate([person.times for person in people]),
            "unliked_ends": np.cumsum([len(person.unliked) for person in people]),
            "unliked": np.concatenate([person.unliked for person in people]),
            "secret": as_array(history.secret),
        }
        self._history.parent.mkdir(mode=0o700, exist_ok=True)
        write_arrays(self._history, fields, secret=True, version=2)


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    users = len(fields["users"])
    return fields | {
        "places": np.arange(users),
        "times": np.full(len(fields["items"]), np.nan),
        "unliked_ends": np.zeros(users, np.int64),
        "unliked": _NOTHING,
        "secret": as_array(b""),
    }


@functools.lru_cache(maxsize=1)
def _shuffled(count: int, secret: bytes, round_digest: bytes) -> np.ndarray:
    """Sorted by 128 random bits each, so that no two tie."""
    return np.lexsort(Stream(secret, b"places" + round_digest).words(2 * count).reshape(2, count))
