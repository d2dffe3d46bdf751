"""One party's record of what has been released, and the refusal of anything past its budget."""

import hashlib
import json
import math
import threading
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Self

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from veilrec.errors import BudgetError, RefusedError, StorageError
from veilrec.privacy.accounting import Budget, Release, epsilon_of
from veilrec.storage import read_json, write_json


class Charge(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    release: Release
    leak: Annotated[float, Field(ge=0)] = 0.0


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid")

    epsilon: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    charges: dict[str, Charge]


class Ledger:
    """Charges are keyed by round, so a round that is taken up again after a crash is paid for once.

    That is safe only because each party also answers a round once. With a `path`, a charge is on disk
    before `charge` returns, and processes that share the file take turns. A checksum shows damage and edits
    by hand. It cannot stop the file's owner from forging one.
    """

    def __init__(self, budget: Budget, path: Path | None = None) -> None:
        self.budget = budget
        self.charges: dict[str, Charge] = {}
        self._path = path
        self._lock: AbstractContextManager[object] = FileLock(f"{path}.lock") if path else threading.Lock()

    @classmethod
    def create(cls, budget: Budget, path: Path) -> Self:
        ledger = cls(budget, path)
        with ledger._lock:
            if path.exists():
                raise StorageError(f"{path} exists, and a ledger is never reset")
            ledger._write(budget, {})
        return ledger

    @classmethod
    def open(cls, path: Path) -> Self:
        budget, charges = _read(path)
        ledger = cls(budget, path)
        ledger.charges = charges
        return ledger

    @property
    def releases(self) -> list[Release]:
        return [charge.release for charge in self.charges.values()]

    @property
    def spent(self) -> float:
        """Epsilon so far, at the budget's delta."""
        return epsilon_of(self.releases, self.budget.noise_delta)

    @property
    def leak(self) -> float:
        return _leak(self.charges.values())

    def charge(self, key: str, charge: Charge) -> None:
        with self._lock:
            self._reload()
            if key in self.charges:
                if self.charges[key] != charge:
                    raise RefusedError(f"round {key} was already charged with other settings")
                return
            charges = {**self.charges, key: charge}
            self._check(charge.release.name, list(charges.values()))
            self._write(self.budget, charges)

    def extend(self, epsilon: float) -> None:
        """Raise the budget to `epsilon`, for an owner who chooses to release more."""
        with self._lock:
            self._reload()
            self._write(Budget(max(epsilon, self.budget.epsilon), self.budget.delta), self.charges)

    def _check(self, name: str, charges: list[Charge]) -> None:
        if math.isinf(self.budget.epsilon):
            return
        total = epsilon_of([charge.release for charge in charges], self.budget.noise_delta)
        if not total <= self.budget.epsilon:
            raise BudgetError(
                f"releasing {name!r} would take epsilon from {self.spent:.4g} to {total:.4g}, "
                f"past the budget of {self.budget.epsilon:g}"
            )
        if _leak(charges) > self.budget.leak_delta:
            raise BudgetError(f"releasing {name!r} would take delta past the budget of {self.budget.delta:g}")

    def _reload(self) -> None:
        if self._path:
            budget, charges = _read(self._path)
            if not self.charges.items() <= charges.items():
                raise StorageError(
                    f"{self._path} has lost charges since it was read; put the newest copy back"
                )
            self.budget, self.charges = budget, charges

    def _write(self, budget: Budget, charges: dict[str, Charge]) -> None:
        if self._path:
            entries = {key: charge.model_dump() for key, charge in charges.items()}
            fields = {"epsilon": json_number(budget.epsilon), "delta": budget.delta, "charges": entries}
            write_json(self._path, fields | {"checksum": _checksum(fields)})
        self.budget, self.charges = budget, charges


def _leak(charges: Collection[Charge]) -> float:
    """One round counts twice: a device shares anew the one that its upgrade from 0.1.0 cut off."""
    leaks = [charge.leak for charge in charges]
    return sum(leaks) + max(leaks, default=0)


def json_number(value: float) -> float | str:
    """JSON has no infinity."""
    return "inf" if math.isinf(value) else value


def _read(path: Path) -> tuple[Budget, dict[str, Charge]]:
    fields = read_json(path)
    checksum = fields.pop("checksum", None)
    try:
        stored = _Stored.model_validate(fields)
    except ValidationError as error:
        raise StorageError(f"{path} is damaged: {error.errors()[0]['msg']}") from error
    if checksum != _checksum(fields):
        raise StorageError(f"{path} is damaged: its checksum is for other charges or another budget")
    return Budget(stored.epsilon, stored.delta), stored.charges


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()
