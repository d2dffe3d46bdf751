"""One party's record of what has been released, and the refusal of anything past its budget."""

import hashlib
import json
import math
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from veilrec.errors import BudgetError, RefusedError, StorageError
from veilrec.privacy.accounting import Budget, Release, epsilon_of
from veilrec.privacy.participation import pack, totals, unpack
from veilrec.storage import read_json, write_json

_CARRIED = "carried:"


class Charge(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    release: Release
    leak: Annotated[float, Field(ge=0)] = 0.0
    clients: str | None = None
    """Those who pay, packed. None stands for everyone."""
    period: Annotated[int, Field(ge=0)] | None = None
    """Each period has the whole budget, since no interaction is in two."""

    def by(self, clients: Collection[int] | np.ndarray) -> Self:
        return self.model_copy(update={"clients": pack(clients)})

    def covers(self, other: Self) -> bool:
        return self == self.joined(other)

    def joined(self, other: Self) -> Self | None:
        """One round's charge for the clients of both, or None if they are not the same round's."""
        if (self.release, self.leak, self.period) != (other.release, other.leak, other.period):
            return None
        if self.clients is None or self.clients == other.clients:
            return self
        return other if other.clients is None else self.by(np.r_[unpack(self.clients), unpack(other.clients)])


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid")

    epsilon: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    charges: dict[str, Charge]
    forfeited: int | None = None
    has_gaps: bool = False


class Ledger:
    """Charges are keyed by round, so a round that is taken up again after a crash is paid for once.

    That is safe only because each party also answers a round once. With a `path`, a charge is on disk
    before `charge` returns, and processes that share the file take turns. A checksum shows damage and edits
    by hand. It cannot stop the file's owner from forging one.
    """

    def __init__(self, budget: Budget, path: Path | None = None) -> None:
        self.budget = budget
        self.charges: dict[str, Charge] = {}
        self.forfeited: int | None = None
        """The last period whose budget counts as spent, as its charges were lost. A lifetime is 0."""
        self.has_gaps = False
        """An aggregator's lacks rounds that nobody could give back. Devices have still kept to the budget."""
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
        budget, stored = _read(path)
        ledger = cls(budget, path)
        ledger.charges, ledger.forfeited, ledger.has_gaps = stored.charges, stored.forfeited, stored.has_gaps
        return ledger

    @property
    def releases(self) -> list[Release]:
        """Those of the client, and the period, whose epsilon is largest."""
        each = [[charge.release for charge in _dearest(own, _price)] for own in self._by_period()]
        return max(each, key=lambda own: epsilon_of(own, self.budget.noise_delta)) if each[1:] else each[0]

    @property
    def spent(self) -> float:
        """The largest epsilon of any client so far, at the budget's delta."""
        if self.forfeited is not None or self.has_gaps:
            return self.budget.epsilon
        return epsilon_of(self.releases, self.budget.noise_delta)

    @property
    def leak(self) -> float:
        return max(map(_leak, self._by_period()))

    def charge(self, key: str, charge: Charge) -> None:
        """A round that is charged again may name more clients."""
        with self._lock:
            self._reload()
            if key in self.charges:
                if (joined := self.charges[key].joined(charge)) is None:
                    raise RefusedError(f"round {key} was already charged with other settings")
                if joined == self.charges[key]:
                    return
                charge = joined
            charges = {**self.charges, key: charge}
            self._check(charge, _in_period(charges.values(), charge.period))
            self._write(self.budget, charges)

    def able(self, clients: Collection[int] | np.ndarray, charge: Charge, key: str = "") -> np.ndarray:
        """A mask of the `clients` who could pay `charge` too. It counts once if it is open under `key`."""
        charges = _in_period([own for name, own in self.charges.items() if name != key], charge.period)
        ids = np.fromiter(clients, np.int64, len(clients))
        paid = np.column_stack([_paid(charges, measure, ids) for measure in (_price, _own_leak)])
        _, examples, kinds = np.unique(paid, axis=0, return_index=True, return_inverse=True)
        able = np.zeros(len(examples), bool)
        # The largest leak counts against every client.
        leakiest = max([*charges, charge], key=_own_leak).by([])
        for kind, client in enumerate(ids[examples]):
            with suppress(BudgetError):
                own = [*_charges_of(client, charges), charge.by([client])]
                self._check(charge, own if _is_pooled(own) else [*own, leakiest])
                able[kind] = True
        return able[kinds.ravel()]

    def adopt(self, whole: "Ledger") -> None:
        """Become a copy of a ledger that holds these rounds and others, on which their results now rest."""
        with self._lock:
            if not self.charges.keys() <= whole.charges.keys():
                raise StorageError(
                    "the federation's ledger lacks rounds of this job; put the newest copy back"
                )
            self.has_gaps = whole.has_gaps
            self._write(whole.budget, dict(whole.charges))

    def extend(self, epsilon: float) -> None:
        """Raise the budget to `epsilon`, for an owner who chooses to release more."""
        with self._lock:
            self._reload()
            self._write(Budget(max(epsilon, self.budget.epsilon), self.budget.delta), self.charges)

    def forfeit(self, period: int) -> None:
        """For an old copy, which cannot know what has been spent since it was made."""
        with self._lock:
            self._reload()
            self.forfeited = max(period, self.forfeited or 0)
            self._write(self.budget, self.charges)

    def carry(self, charges: Mapping[str, Charge], *, has_gaps: bool = False) -> None:
        """Take on what another party has recorded. Under keys of their own, these pay for no round here."""
        with self._lock:
            self._reload()
            whole, self.has_gaps = dict(self.charges), has_gaps
            for given, charge in charges.items():
                try:
                    unpack(charge.clients or pack([]))
                except (ValueError, zlib.error) as error:
                    raise RefusedError("a charge to carry over cannot be read") from error
                name = given.removeprefix(_CARRIED)
                # A round that was open at a backup does not yet name those who paid.
                own = whole.setdefault(key := name if name in whole else _CARRIED + name, charge)
                whole[key] = own.joined(charge) or own
            self._write(self.budget, whole)

    def _by_period(self) -> list[list[Charge]]:
        periods = dict.fromkeys(charge.period for charge in self.charges.values())
        return [_in_period(self.charges.values(), period) for period in periods] or [[]]

    def _check(self, new: Charge, charges: list[Charge]) -> None:
        name = new.release.name
        if math.isinf(self.budget.epsilon):
            return
        if self.forfeited is not None and (new.period or 0) <= self.forfeited:
            raise BudgetError("this device was restored, and its budget up to then counts as spent")
        # What a client in every round would have spent is quicker to find, and often small enough.
        everyone = [charge.model_copy(update={"clients": None}) for charge in charges]
        total = epsilon_of([charge.release for charge in charges], self.budget.noise_delta)
        if total <= self.budget.epsilon and _leak(everyone) <= self.budget.leak_delta:
            return
        total = epsilon_of([charge.release for charge in _dearest(charges, _price)], self.budget.noise_delta)
        if not total <= self.budget.epsilon:
            raise BudgetError(
                f"releasing {name!r} would take epsilon to {total:.4g}, "
                f"past the budget of {self.budget.epsilon:g}"
            )
        if _leak(charges) > self.budget.leak_delta:
            raise BudgetError(f"releasing {name!r} would take delta past the budget of {self.budget.delta:g}")

    def _reload(self) -> None:
        if self._path:
            budget, stored = _read(self._path)
            charges, self.forfeited, self.has_gaps = stored.charges, stored.forfeited, stored.has_gaps
            if not all(key in charges and charges[key].covers(own) for key, own in self.charges.items()):
                raise StorageError(
                    f"{self._path} has lost charges since it was read; put the newest copy back"
                )
            self.budget, self.charges = budget, charges

    def _write(self, budget: Budget, charges: dict[str, Charge]) -> None:
        if self._path:
            entries = {key: charge.model_dump(exclude_none=True) for key, charge in charges.items()}
            fields = {
                "epsilon": json_number(budget.epsilon),
                "delta": budget.delta,
                "charges": entries,
                "forfeited": self.forfeited,
                "has_gaps": self.has_gaps,
            }
            write_json(self._path, fields | {"checksum": _checksum(fields)}, version=2)
        self.budget, self.charges = budget, charges


def _in_period(charges: Iterable[Charge], period: int | None) -> list[Charge]:
    return [charge for charge in charges if charge.period == period]


def _price(charge: Charge) -> float:
    """Among unsampled releases of one mechanism, epsilon grows with the sum of these."""
    release = charge.release
    return (
        max(release.noise_multiplier, 1e-9) ** (-1 if release.mechanism == "laplace" else -2) * release.steps
    )


def _own_leak(charge: Charge) -> float:
    return charge.leak


def _is_pooled(charges: Collection[Charge]) -> bool:
    """Prices cannot rank clients under sampled steps or two mechanisms, so then all count as paying all."""
    kinds = {(charge.release.mechanism, charge.release.sampling_rate < 1) for charge in charges}
    return len(kinds) > 1 or any(sampled for _, sampled in kinds) or not any(own.clients for own in charges)


def _paid(charges: Collection[Charge], measure: Callable[[Charge], float], clients: np.ndarray) -> np.ndarray:
    return totals([charge.clients for charge in charges], [measure(charge) for charge in charges], clients)


def _charges_of(client: int, charges: Collection[Charge]) -> list[Charge]:
    if _is_pooled(charges):
        return list(charges)
    return [charge for charge in charges if charge.clients is None or client in unpack(charge.clients)]


def _dearest(charges: Collection[Charge], measure: Callable[[Charge], float]) -> list[Charge]:
    """The charges of the client who has paid most. Client -1 stands for those whom no charge names."""
    if _is_pooled(charges):
        return list(charges)
    named = np.unique(np.concatenate([[-1], *(unpack(own.clients) for own in charges if own.clients)]))
    return _charges_of(named[_paid(charges, measure, named).argmax()], charges)


def _leak(charges: Collection[Charge]) -> float:
    """One round counts twice: a device shares anew the one that its upgrade from 0.1.0 cut off."""
    most = max(map(_own_leak, charges), default=0)
    return sum(map(_own_leak, _dearest(charges, _own_leak))) + most


def json_number(value: float) -> float | str:
    """JSON has no infinity."""
    return "inf" if math.isinf(value) else value


def _read(path: Path) -> tuple[Budget, _Stored]:
    # Format 2 only adds fields that may be absent.
    fields = read_json(path, [dict])
    checksum = fields.pop("checksum", None)
    try:
        stored = _Stored.model_validate(fields)
    except ValidationError as error:
        raise StorageError(f"{path} is damaged: {error.errors()[0]['msg']}") from error
    if checksum != _checksum(fields):
        raise StorageError(f"{path} is damaged: its checksum is for other charges or another budget")
    return Budget(stored.epsilon, stored.delta), stored


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()
