"""What a device keeps for its owner: the history and attributes, and the last model."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from filelock import FileLock

from veilrec.client.device import forms
from veilrec.client.device.outbox import Outbox
from veilrec.client.device.screening import Screen
from veilrec.data.dataset import Dataset, binary_matrix
from veilrec.errors import DataError, RefusedError, StorageError
from veilrec.federation.home import Home
from veilrec.federation.limits import unpack_untrusted
from veilrec.models.base import Model
from veilrec.models.registry import restore
from veilrec.privacy.users import Users
from veilrec.storage import read_arrays, write_arrays, write_json

CONTACT = "last-contact"
"""A file that is touched whenever the server has answered."""


@dataclass
class Person:
    """`items` are ascending positions in the catalogue."""

    items: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    attributes: dict[str, str] = field(default_factory=dict)


class Store:
    """A running client and the owner's commands take turns through `lock`."""

    def __init__(self, home: Home) -> None:
        self.home, self.outbox = home, Outbox(home.path)
        self.screen = Screen(home.federation)
        self.lock = FileLock(home.path / "store.lock")
        self._history = home.path / "personal" / "history.safetensors"
        self._model, self._withdrawal = home.path / "model.safetensors", home.path / "withdrawn.json"
        self._read: tuple[tuple[int, int, int], Users] | None = None

    def dataset(self) -> Dataset:
        people, catalogue = self._people(), self.home.federation.catalogue
        rows = [person.items for person in people.values()]
        indices, lengths = np.concatenate([np.zeros(0, np.int32), *rows]), np.array(list(map(len, rows)), int)
        names = dict.fromkeys(name for person in people.values() for name in person.attributes)
        attributes = {name: tuple(p.attributes.get(name, "") for p in people.values()) for name in names}
        matrix = binary_matrix(indices, lengths, len(catalogue))
        return Dataset(tuple(people), catalogue, matrix, user_attributes=attributes)

    def users(self) -> Users:
        """One row for each enrolled place. A place that nobody fills has an empty history.

        The file is read once until it changes, or a server could time that reading request after request.
        """
        if not self._history.exists():
            self._read = None
            return self._enrolled_users()
        stat = self._history.stat()
        version = stat.st_ino, stat.st_mtime_ns, stat.st_size
        if self._read is None or self._read[0] != version:
            self._read = version, self._enrolled_users()
        return self._read[1]

    def _enrolled_users(self) -> Users:
        dataset, keys = self.dataset(), self.home.keys
        dataset.matrix.resize(keys.users, len(dataset.catalogue))
        blanks = ("",) * (keys.users - len(dataset.users))
        attributes = {name: np.array(own + blanks, object) for name, own in dataset.user_attributes.items()}
        return Users(
            dataset.matrix, np.arange(keys.first, keys.first + keys.users, dtype=np.uint64), attributes
        )

    def add(self, new: Dataset) -> None:
        """Merge `new` into the history. On a device for one user, it is that user's whatever its label."""
        with self.lock:
            people, room = self._people(), self.home.keys.users
            names = tuple(people) if room == len(people) == len(new.users) == 1 else new.users
            if (count := len({*people, *names})) > room:
                raise DataError(
                    f"that makes {count:,} users with those stored, and this node is enrolled for {room:,}"
                )
            for row, name in enumerate(names):
                person = people.setdefault(name, Person())
                items = new.matrix.indices[new.matrix.indptr[row] : new.matrix.indptr[row + 1]]
                person.items = np.union1d(person.items, items)
                stated = {key.lower(): own[row] for key, own in new.user_attributes.items() if own[row]}
                if not all(map(forms.text, [name, *stated, *stated.values()])):
                    raise DataError("a user's id or attribute is not UTF-8 text")
                person.attributes |= stated
            if people:
                self._write(people)

    def erase(self, user: str | None = None) -> None:
        """Remove one user or all, with the reports made from their data. The ledger stays as it is."""
        with self.lock:
            people = {} if user is None else self._people()
            if user is not None and people.pop(user, None) is None:
                raise DataError(f"there is no user {user!r} on this node")
            self.outbox.close()
            if people:
                self._write(people)
            # That includes any copy that a crash has left half written.
            for path in self._history.parent.glob("*"):
                if not people or path != self._history:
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

    def _people(self) -> dict[str, Person]:
        if not self._history.exists():
            return {}
        stored = read_arrays(self._history)
        try:
            self._check_history(stored)
        except RefusedError as error:
            raise StorageError(
                f"{self._history} is damaged; `veilrec deploy erase --all` clears it"
            ) from error
        rows = np.split(stored["items"], stored["ends"][:-1])
        return {
            name: Person(items, dict(attributes))
            for (name, attributes), items in zip(stored["users"], rows, strict=True)
        }

    def _check_history(self, stored: dict[str, Any]) -> None:
        """Compiled loops trust the positions."""
        attributes = forms.several(forms.in_order(forms.text, forms.text), 0, sys.maxsize)
        catalogue = len(self.home.federation.items)

        def ends(value: Any) -> bool:
            return (
                forms.array((np.int64,), len(stored["users"]))(value)
                and (np.diff(value, prepend=0) >= 0).all()
            )

        def items(value: Any) -> bool:
            return (
                forms.array((np.int32, np.int64), int(stored["ends"][-1]))(value)
                and ((value >= 0) & (value < catalogue)).all()
            )

        users = forms.several(forms.in_order(forms.text, attributes), 1, self.home.keys.users)
        forms.require(stored, "the history", {"users": users, "ends": ends, "items": items})

    def _write(self, people: Mapping[str, Person]) -> None:
        rows = [person.items for person in people.values()]
        fields = {
            "users": [(name, list(person.attributes.items())) for name, person in people.items()],
            "items": np.concatenate(rows),
            "ends": np.cumsum(list(map(len, rows))),
        }
        self._history.parent.mkdir(mode=0o700, exist_ok=True)
        write_arrays(self._history, fields, secret=True)
