"""What a device keeps: its owner's history and attributes, the latest round's reports and the last model."""

import functools
import itertools
import shutil
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from filelock import FileLock
from pydantic import Field
from scipy.sparse import csr_array

from veilrec.client.screening import Screen
from veilrec.crypto.randomness import SEED_BYTES, Randomness, Stream
from veilrec.data.dataset import Catalogue, Dataset, binary_matrix
from veilrec.data.options import DataOptions
from veilrec.errors import DataError, RefusedError, StorageError
from veilrec.jit import interpreting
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
from veilrec.training.options import TrainingSettings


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


_MOST_INTERPRETED_ITEMS = 200_000
_NO_PERIOD = -1
_EVENT = np.dtype([("item", "<i4"), ("period", "<i4"), ("liked", "u1"), ("time", "<f8"), ("rating", "<f4")])
CLOCK_SECONDS = 1e8, 1e10
"""From 1973 to 2286."""
TICKS = 1, 1e3, 1e6, 1e9
"""A clock's times count seconds, or one of these parts of a second."""


@dataclass
class Person:
    """`events` has one verdict for each item and period, in the order of their adding."""

    place: int
    events: np.ndarray = field(default_factory=lambda: np.zeros(0, _EVENT))
    attributes: dict[str, str] = field(default_factory=dict)


def _events(
    items: np.ndarray, *, liked: Any, times: Any = None, periods: Any = _NO_PERIOD, ratings: Any = None
) -> np.ndarray:
    events = np.zeros(len(items), _EVENT)
    events["item"], events["liked"], events["period"] = items, liked, periods
    events["time"], events["rating"] = (np.nan if own is None else own for own in (times, ratings))
    return events


def _standing(events: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each key, the newer verdict stands. A like that is repeated has its latest time."""
    _, found = np.unique(keys, return_inverse=True)
    last, latest = np.zeros(found.max(initial=-1) + 1, int), np.full(len(events), np.nan)
    np.maximum.at(last, found, np.arange(len(events)))
    np.fmax.at(latest, found, events["time"])
    last.sort()
    kept = events[last]
    kept["time"] = np.where(kept["liked"], latest[found[last]], np.nan)
    return kept


@dataclass
class _History:
    people: dict[str, Person] = field(default_factory=dict)
    items: dict[str, int] = field(default_factory=dict)
    """The ids that events refer to, with their numbers. The catalogue may not have them all yet."""
    secret: bytes = field(default=b"", repr=False)
    """Keys each round's shuffle. The node draws it, since whoever enrolled the node has seen its keys."""


_Pair = Annotated[list[Text], Field(min_length=2, max_length=2)]


@dataclass
class _StoredHistory:
    """Compiled loops trust the positions."""

    users: Annotated[list[Annotated[tuple[Text, list[_Pair]], Field(strict=False)]], size("users")]
    places: Annotated[np.ndarray, integers("users")]
    ends: Annotated[np.ndarray, integers("users")]
    ids: list[Text]
    items: Annotated[np.ndarray, integers("events")]
    periods: Annotated[np.ndarray, integers("events")]
    liked: Annotated[np.ndarray, array((np.uint8,), "events")]
    times: np.ndarray
    ratings: np.ndarray
    secret: Annotated[np.ndarray, array((np.uint8,), "secret")]

    def check_fields(self, allowed: Allowed) -> None:
        items, ends = self.items, self.ends
        require(ends[-1] == len(items) and ends.min() >= 0 and (np.diff(ends) >= 0).all())
        require(((items >= 0) & (items < len(self.ids))).all() and len(set(self.ids)) == len(self.ids))
        require(len(np.intersect1d(self.places, np.arange(len(allowed.limits["users"])))) == len(self.places))
        require((self.times.dtype, self.times.shape) == (np.float64, items.shape))
        require((self.ratings.dtype, self.ratings.shape) == (np.float32, items.shape))
        require(len(self.secret) in (0, SEED_BYTES))


class Store:
    """A running client and the owner's commands take turns through `lock`."""

    def __init__(self, home: PartyFolder) -> None:
        self.home, self.outbox = home, Outbox(home.path)
        self.lock = FileLock(home.path / "store.lock")
        self._history = home.path / "personal" / "history.safetensors"
        self._model, self._withdrawal = home.path / "model.safetensors", home.path / "withdrawn.json"
        self._read: tuple[object, Users, bytes] | None = None
        self._screen: tuple[str, Screen] | None = None

    @property
    def screen(self) -> Screen:
        """Made when needed, so that a history can be added or erased without the federation's plugin."""
        if self._screen is None or self._screen[0] != self.home.federation.head:
            self._screen = self.home.federation.head, Screen.of(self.home.federation)
        return self._screen[1]

    @property
    def is_interpreted(self) -> bool:
        """One user's work is too little to be worth a compiler's memory, unless it is encrypted or vast."""
        federation = self.home.federation
        is_small = self.home.keys.users == 1 and len(federation.items) <= _MOST_INTERPRETED_ITEMS
        return is_small and federation.protocol.aggregation != "ckks"

    def computing(self) -> AbstractContextManager[None]:
        return interpreting() if self.is_interpreted else nullcontext()

    def read(self, source: Any, options: DataOptions, time: float | None = None) -> Dataset:
        """A history for `add`, with the items that the catalogue lacks. `time` is that of all its likes."""
        # It imports polars, which a device that only reports need not hold in memory.
        from veilrec.data.load import load_histories

        catalogue = self.home.federation.catalogue
        new = load_histories(source, catalogue, options, keep_unknown=True, periods=self._periods_of)
        notes = []
        if time is not None:
            # A list is oldest first, and keeps that order.
            places = np.ones(new.matrix.nnz) if new.times is None else new.times
            new = replace(new, times=time + (places - 1) / 1000)
        if unknown := new.description.unmatched:
            notes.append(f"items kept until the catalogue has them: {len(unknown):,}")
        untimed = (self._periods(new) == _NO_PERIOD).sum()
        if untimed and self.home.federation.protocol.period_days:
            notes.append(f"likes with no clock time, which serve lists but no round: {untimed:,}")
        return replace(new, description=new.description.noting(*notes))

    def dataset(self, *, everything: bool = False) -> Dataset:
        """With `everything`, the items that the catalogue lacks follow its own."""
        history, catalogue = self._stored(), self.home.federation.catalogue
        if everything:
            unknown = (item for item in history.items if item not in catalogue.positions)
            catalogue = Catalogue((*catalogue.ids, *unknown))
        data = _dataset(tuple(history.people), list(history.people.values()), history.items, catalogue)
        return data if data.times is not None and np.isfinite(data.times).any() else replace(data, times=None)

    def users(self, period: int | None = None) -> Users:
        """One row for each enrolled place. A place that nobody fills has an empty history.

        A period's rows hold its own likes, and nothing that depends on any other period: no attributes, and
        no dislikes, which have no time.
        """
        return self._current(period)[0]

    def _current(self, period: int | None) -> tuple[Users, bytes]:
        """The file is read once until it changes, or a server could time that request after request."""
        with self.lock:
            if self._read is None or self._read[0] != (self._version(), period):
                history = self._stored()
                if history.people and not history.secret:
                    self._write(history)
                self._read = (self._version(), period), self._enrolled_users(history, period), history.secret
            return self._read[1:]

    def places(self, round_: Round) -> np.ndarray:
        """The row of `users` for which each of a host's client ids reports in this round.

        The server can sum any subset of the ids. Shuffled in secret and anew for each round, the others'
        ids have one distribution with or without any user (docs/reference/proofs.md).
        """
        return _shuffled(self.home.keys.users, self._current(round_.protocol.period)[1], round_.digest)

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
            unliked = csr_array(new.matrix.shape) if new.unliked is None else new.unliked
            if not all(map(is_text, new.description.unmatched)):
                raise DataError("an item's id is not UTF-8 text")
            numbers = np.zeros(len(new.catalogue), np.int32)
            for at in np.union1d(new.matrix.indices, unliked.indices).tolist():
                numbers[at] = history.items.setdefault(new.catalogue.ids[at], len(history.items))
            likes = _events(
                numbers[new.matrix.indices],
                liked=True,
                times=new.times,
                periods=self._periods(new),
                ratings=new.ratings,
            )
            dislikes = _events(numbers[unliked.indices], liked=False)
            for row, name in enumerate(names):
                person = people[name] = people.get(name) or Person(next(free))
                own, seen = (slice(*part.indptr[row : row + 2]) for part in (new.matrix, unliked))
                # As in any file, a like beats a dislike, which may be another period's row.
                events = np.concatenate([person.events, dislikes[seen], likes[own]])
                person.events = _standing(events, (events["period"].astype(np.int64) << 32) + events["item"])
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
            self._check_model(state)
        except RefusedError as error:
            raise StorageError(f"{self._model} is damaged: {error}") from error
        return restore(state)

    def keep_model(self, packed: bytes) -> None:
        """A model that cannot rank this catalogue never replaces one that can."""
        state = unpack_untrusted(packed)
        self._check_model(state)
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

    def _check_model(self, state: dict[str, Any]) -> None:
        """It may be for an earlier version of the catalogue, whose positions still hold."""
        popularity, federation = state.get("popularity"), self.home.federation
        items = popularity.size if isinstance(popularity, np.ndarray) else 0
        if items == len(federation.items) or items not in self.home.catalogue_sizes:
            self.screen.check_model(state)
        else:
            Screen(TrainingSettings.pinned_by(federation), items).check_model(state)

    def _periods(self, new: Dataset) -> np.ndarray:
        return self._periods_of(np.full(new.matrix.nnz, np.nan) if new.times is None else new.times)

    def _periods_of(self, times: np.ndarray) -> np.ndarray:
        """Each like's period, which its own time fixes for good."""
        federation, periods = self.home.federation, np.full(len(times), _NO_PERIOD)
        for seconds in (times / ticks for ticks in TICKS if federation.protocol.period_days):
            on_clock = (CLOCK_SECONDS[0] <= seconds) & (seconds < CLOCK_SECONDS[1])
            periods[on_clock] = list(map(federation.period_of, seconds[on_clock].tolist()))
        return periods

    def _version(self) -> object:
        stat = self._history.stat() if self._history.exists() else None
        return stat and (stat.st_ino, stat.st_mtime_ns, stat.st_size), self.home.federation.head

    def _enrolled_users(self, history: _History, period: int | None) -> Users:
        keys, federation = self.home.keys, self.home.federation
        names, people = [""] * keys.users, [Person(0)] * keys.users
        for name, person in history.people.items():
            if federation.protocol.period_days:
                events = person.events[person.events["period"] == period]
                # Else whether a user has a name, and so a seed, would depend on other periods.
                name, person = name if len(events) else "", Person(person.place, events)
            names[person.place], people[person.place] = name, person
        users = Users.from_dataset(_dataset(tuple(names), people, history.items, federation.catalogue))
        # Devices for one user all call that user the same, and must not all draw alike.
        return users if keys.users > 1 else replace(users, seeds=np.array([keys.first], np.uint64))

    def _stored(self) -> _History:
        if not self._history.exists():
            return _History()
        stored = read_arrays(self._history, [functools.partial(_from_format_1, self.home.federation.items)])
        try:
            checked(_StoredHistory, stored, Allowed({"users": range(1, self.home.keys.users + 1)}))
        except RefusedError as error:
            raise StorageError(
                f"{self._history} is damaged; `veilrec deploy erase --all` clears it"
            ) from error
        events = _events(
            stored["items"], **{name: stored[name] for name in ("liked", "times", "periods", "ratings")}
        )
        rows = zip(
            stored["users"], stored["places"].tolist(), np.split(events, stored["ends"][:-1]), strict=True
        )
        people = {name: Person(at, own, dict(more)) for (name, more), at, own in rows}
        return _History(
            people, {item: at for at, item in enumerate(stored["ids"])}, stored["secret"].tobytes()
        )

    def _write(self, history: _History) -> None:
        history.secret = history.secret or Randomness.secure().key()
        people, ids = history.people.values(), list(history.items)
        events = np.concatenate([person.events for person in people])
        # An erased user's ids go with them.
        used, items = np.unique(events["item"], return_inverse=True)
        fields = {
            "users": [(name, list(person.attributes.items())) for name, person in history.people.items()],
            "places": np.array([person.place for person in people]),
            "ends": np.cumsum([len(person.events) for person in people]),
            "ids": [ids[at] for at in used.tolist()],
            "items": items.astype(np.int32),
            "periods": events["period"],
            "liked": events["liked"],
            "times": events["time"],
            "ratings": events["rating"],
            "secret": as_array(history.secret),
        }
        self._history.parent.mkdir(mode=0o700, exist_ok=True)
        write_arrays(self._history, fields, secret=True, version=2)


def _dataset(
    names: tuple[str, ...], people: Sequence[Person], ids: Iterable[str], catalogue: Catalogue
) -> Dataset:
    positions = np.array([catalogue.positions.get(item, -1) for item in ids], np.int64)
    events = np.concatenate([np.zeros(0, _EVENT), *(person.events for person in people)])
    rows = np.repeat(np.arange(len(people)), [len(person.events) for person in people])
    known = positions[events["item"]] >= 0
    cells = (rows * len(catalogue) + positions[events["item"]])[known]
    # Numbered by cell, the events that stand come out in the order of a matrix.
    cells, numbers = np.unique(cells, return_inverse=True)
    events = events[known]
    events["item"] = numbers
    events = _standing(events, numbers)
    events = events[np.argsort(events["item"])]
    liked = events["liked"] > 0

    def matrix(own: np.ndarray) -> csr_array:
        row, column = np.divmod(own, len(catalogue))
        return binary_matrix(column, np.bincount(row, minlength=len(people)), len(catalogue))

    columns = dict.fromkeys(name for person in people for name in person.attributes)
    return Dataset(
        names,
        catalogue,
        matrix(cells[liked]),
        ratings=events["rating"][liked] if np.isfinite(events["rating"]).any() else None,
        times=events["time"][liked],
        user_attributes={name: tuple(p.attributes.get(name, "") for p in people) for name in columns},
        unliked=matrix(cells[~liked]),
    )


def _from_format_1(catalogue: Sequence[str], fields: dict[str, Any]) -> dict[str, Any]:
    """It held the catalogue positions of likes."""
    count = len(fields["items"])
    return fields | {
        "places": np.arange(len(fields["users"])),
        "ids": list(catalogue),
        "periods": np.full(count, _NO_PERIOD),
        "liked": np.ones(count, np.uint8),
        "times": np.full(count, np.nan),
        "ratings": np.full(count, np.nan, np.float32),
        "secret": as_array(b""),
    }


@functools.lru_cache(maxsize=1)
def _shuffled(count: int, secret: bytes, round_digest: bytes) -> np.ndarray:
    """Sorted by 128 random bits each, so that no two tie."""
    return np.lexsort(Stream(secret, b"places" + round_digest).words(2 * count).reshape(2, count))
