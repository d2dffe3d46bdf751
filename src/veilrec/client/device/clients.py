"""The simulator's client code, inside the limits that a real device keeps for itself."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from veilrec.client.clients import Clients
from veilrec.client.device.screening import check_query
from veilrec.client.device.store import Store
from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError
from veilrec.federation.enrolment import client_sizes
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.query import Query, SiloTraining
from veilrec.privacy.reports import Report, check_round_key, report_bytes
from veilrec.privacy.rounds import Round


@dataclass
class DeviceClients(Clients):
    store: Store = field(kw_only=True)

    @classmethod
    def of(cls, store: Store) -> Self:
        keys, protocol = store.home.keys, store.home.federation.protocol
        sizes = client_sizes(keys.first, keys.users, silos=protocol.silos)
        ids, users = np.array(list(sizes)), np.array(list(sizes.values()))
        return cls(ids, users, store.users(), protocol, Randomness.secure(), keys.signing, store=store)

    def reports(self, round_: Round, query: Query, round_key: bytes, asked: Sequence[int]) -> list[Report]:
        """Check, charge, store, and only then answer. No check depends on anyone's data."""
        home, outbox = self.store.home, self.store.outbox
        self._admit(round_, query, round_key, asked)
        request = hashlib.sha256(round_.digest + hashlib.sha256(round_key).digest() + query.encode())
        outbox.open(round_.key, request.hexdigest(), home.ledger)
        home.ledger.charge(round_.key, round_.charge)
        reports = {client: report for client in asked if (report := outbox.get(client))}
        if fresh := [client for client in asked if client not in reports]:
            for report in super().reports(round_, query, round_key, fresh):
                outbox.put(report)
                reports[report.client] = report
        home.log("answered", round=round_.key, name=round_.release.name, reports=len(asked), new=len(fresh))
        return [reports[client] for client in asked]

    def clipped(self, round_: Round, query: Query, rows: np.ndarray) -> Clipped:
        """Whether a query fails can depend on a history, so a failure looks like any other report: zeros.

        It must not touch the other users of the batch either, or one user would count for many.
        """
        try:
            return super().clipped(round_, query, rows)
        except Exception as error:
            if len(rows) == 1:
                self.store.home.log("zeros", round=round_.key, cause=type(error).__name__)
                lefts, rights = (
                    [np.zeros((1, n)) for n in sizes] for sizes in zip(*round_.shape.terms, strict=True)
                )
                return Clipped(round_.bounds, lefts, rights)
        alone = [self.clipped(round_, query, row[None]).dense() for row in rows]
        return Clipped(
            round_.bounds,
            [np.vstack(term) for term in zip(*(one.lefts for one in alone), strict=True)],
            [np.vstack(term) for term in zip(*(one.rights for one in alone), strict=True)],
        )

    def _silo_vector(self, round_: Round, query: Query, place: int) -> np.ndarray:
        if not isinstance(query, SiloTraining):
            return super()._silo_vector(round_, query, place)
        try:
            return super()._silo_vector(round_, query, place)
        except Exception as error:
            self.store.home.log("zeros", round=round_.key, cause=type(error).__name__)
            return np.zeros(round_.shape.size, np.int64)

    def _admit(self, round_: Round, query: Query, round_key: bytes, asked: Sequence[int]) -> None:
        home = self.store.home
        if self.store.is_withdrawn:
            raise RefusedError("this device has withdrawn")
        home.federation.admit(round_, home.ledger)
        self._check(round_, query)
        check_query(query, len(home.federation.items))
        self.places(asked)
        if self.protocol.aggregation == "ckks":
            check_round_key(round_key, round_)
        if round_.reach < self.sizes.max():
            raise RefusedError("the round has no room for this silo's sum")
        home.federation.check_size("the reply", len(asked) * report_bytes(round_))
