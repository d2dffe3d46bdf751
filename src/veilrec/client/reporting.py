"""The simulator's client code, inside the limits on budget and timing that a real device keeps for itself."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from veilrec.client.clients import Clients
from veilrec.client.store import Store
from veilrec.crypto.randomness import Randomness
from veilrec.data.dataset import binary_matrix
from veilrec.errors import RefusedError
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.contribution import Rows
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
from veilrec.protocol.keys import client_sizes
from veilrec.protocol.reports import Report, check_round_key, report_bytes

# A device's hold, in units of the federation's reply_jitter: at least, and more by the size of its work.
_LEAST, _PER_USER, _PER_USER_ITEM, _PER_BYTE = 5, 0.25, 1 / 80_000, 1 / 20e6
_LATER = 4
_REHEARSED: set[type[Query]] = set()


def hold_seconds(round_: Round, users: int, items: int, unit: float) -> float:
    """How long after the start of its work a node sends its reports. It follows from public sizes alone."""
    reports = 1 if round_.protocol.silos else users
    work = users * (_PER_USER + _PER_USER_ITEM * items) + reports * _PER_BYTE * report_bytes(round_)
    return unit * (_LEAST + work)


@contextmanager
def leaving_on_time(seconds: float, on_overrun: Callable[[float], object]) -> Iterator[None]:
    """The block ends after `seconds`. If its work is not done by then, after 4 times that, 16, and so on."""
    started, departure = time.monotonic(), seconds
    yield
    while started + departure < time.monotonic():
        departure *= _LATER
    if departure > seconds:
        on_overrun(departure)
    time.sleep(max(0, started + departure - time.monotonic()))


def rehearse(store: Store, round_: Round, query: Query, round_key: bytes) -> None:
    """Report on public histories, which loads and compiles what a real one could be the first to need."""
    if type(query) in _REHEARSED:
        return
    items, protocol = len(store.home.federation.items), store.home.federation.protocol
    for own in np.arange(0), np.arange(0, items, 2), np.arange(items):
        client = Clients(np.arange(1), np.ones(1, int), _stand_in(own, items), protocol, Randomness.secure())
        with suppress(Exception):
            client.reports(round_, query, round_key, [0])
    _REHEARSED.add(type(query))


def _stand_in(own: np.ndarray, items: int) -> Users:
    """With all that a stored user has: times, and every other item seen."""
    likes, seen = (binary_matrix(row, np.array([len(row)]), items) for row in (own, np.arange(1, items, 2)))
    times = csr_array((own.astype(float), likes.indices, likes.indptr), likes.shape)
    return replace(Users.of(likes), unliked=seen, times=times)


@dataclass
class DeviceClients(Clients):
    store: Store = field(kw_only=True)

    @classmethod
    def of(cls, store: Store) -> Self:
        keys, protocol = store.home.keys, store.home.federation.protocol
        sizes = client_sizes(keys.first, keys.users, silos=protocol.silos)
        ids, users = np.array(list(sizes)), np.array(list(sizes.values()))
        unread = Users.of(sparse.csr_array((0, 0)))
        return cls(ids, users, unread, protocol, Randomness.secure(), keys.signing, store=store)

    def reports(self, round_: Round, query: Query, round_key: bytes, asked: Sequence[int]) -> list[Report]:
        """Check, charge, store, and only then answer. No check depends on anyone's data."""
        home, outbox = self.store.home, self.store.outbox
        self._admit(round_, query, round_key, asked)
        request = hashlib.sha256(round_.digest + hashlib.sha256(round_key).digest() + query.encode())
        outbox.open(round_, request.hexdigest(), home.ledger)
        home.ledger.charge(round_.key, round_.charge)
        reports = {client: report for client in asked if (report := outbox.get(client))}
        if fresh := [client for client in asked if client not in reports]:
            for report in self._new_reports(round_, query, round_key, fresh):
                outbox.put(report)
                reports[report.client] = report
        home.log("answered", round=round_.key, name=round_.release.name, reports=len(asked), new=len(fresh))
        return [reports[client] for client in asked]

    def _new_reports(
        self, round_: Round, query: Query, round_key: bytes, asked: Sequence[int]
    ) -> list[Report]:
        """The only reading of histories. A failure ends the round, so the server cannot time it again."""
        try:
            self.users = self.store.users(round_.protocol.period)
            return super().reports(round_, query, round_key, asked)
        except Exception:
            self.store.outbox.close()
            raise

    def clipped(self, round_: Round, query: Query, rows: np.ndarray) -> Clipped:
        """The query meets one user at a time, so that no user can change what another adds."""
        if not self.protocol.silos:
            rows = self.store.places(round_)[rows]
        alone = [self._clipped_alone(round_, query, row) for row in rows]
        clipped = Clipped(
            round_.bounds,
            [_stacked(term) for term in zip(*(one.lefts for one in alone), strict=True)],
            [np.vstack(term) for term in zip(*(one.rights for one in alone), strict=True)],
        )
        # Squaring a sparse row would take a time that grows with the square of its length.
        return clipped.dense() if round_.shape.square else clipped

    def _clipped_alone(self, round_: Round, query: Query, row: int) -> Clipped:
        """Whether a query fails can depend on a history, so a failure looks like any other report: zeros."""
        try:
            clipped = super().clipped(round_, query, np.array([row]))
            if len(clipped) == 1:
                return clipped
            cause = "not one row"
        except Exception as error:
            cause = type(error).__name__
        self.store.home.log("zeros", round=round_.key, cause=cause)
        lefts = [sparse.csr_array((1, rows)) for rows, _ in round_.shape.terms]
        return Clipped(round_.bounds, lefts, [np.zeros((1, columns)) for _, columns in round_.shape.terms])

    def _admit(self, round_: Round, query: Query, round_key: bytes, asked: Sequence[int]) -> None:
        home = self.store.home
        if self.store.is_withdrawn:
            raise RefusedError("this device has withdrawn")
        home.federation.admit(round_, home.ledger)
        self._check(round_, query)
        self.places(asked)
        if self.protocol.aggregation == "ckks":
            check_round_key(round_key, round_)
        if round_.reach < self.sizes.max():
            raise RefusedError("the round has no room for this silo's sum")
        home.federation.check_size("the reply", len(asked) * report_bytes(round_))


def _stacked(rows: Sequence[Rows]) -> Rows:
    if all(isinstance(row, np.ndarray) for row in rows):
        return np.vstack(rows)
    return sparse.vstack([sparse.csr_array(row) for row in rows], format="csr")
