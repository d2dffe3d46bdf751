"""The server's running sum under each aggregation. Reports stream through, and none is kept."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from veilrec.aggregators.base import Verifier
from veilrec.aggregators.helper import challenge_key
from veilrec.crypto.shares import plus
from veilrec.errors import RefusedError, ReportError
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.rounds import Round
from veilrec.protocol.reports import ENVELOPE_ROOM, Report, factor_bytes, unpack_factors
from veilrec.storage import pack_arrays, unpack_arrays


class Tally(ABC):
    """A round's sum, or a part that `merge` joins to the rest. A rejected report changes only `rejected`."""

    total: Any

    def __init__(self, round_: Round) -> None:
        self.round = round_
        self.accepted: set[int] = set()
        self.rejected = self.received_bytes = 0

    def add(self, reports: Sequence[Report], asked: Collection[int]) -> None:
        self.add_batch([(reports, asked)])

    def add_batch(self, replies: Iterable[tuple[Sequence[Report], Collection[int]]]) -> None:
        """Each reply's reports, with the clients that its node was asked for."""
        fresh: dict[int, Report] = {}
        received, before = 0, len(self.accepted)
        for reports, asked in replies:
            expected = set(asked) - self.accepted
            fresh |= {report.client: report for report in reversed(reports) if report.client in expected}
            received += len(reports)
            self.received_bytes += sum(len(report.body) + len(report.envelopes) for report in reports)
        self._add_all(list(fresh.values()))
        self.rejected += received - (len(self.accepted) - before)

    def merge(self, other: Self) -> None:
        if self.accepted & other.accepted:
            raise RefusedError("two parts of a round hold the same client")
        self.accepted |= other.accepted
        self.rejected += other.rejected
        self.received_bytes += other.received_bytes

    def saved_total(self) -> bytes:
        return pack_arrays({"total": self.total})

    def saved_vouchers(self, client: int) -> bytes:
        return b""

    def restore(self, total: bytes | None, vouchers: Mapping[int, bytes]) -> None:
        """Take up a sum, and the clients in it, as they were saved."""
        self.accepted = set(vouchers)
        if total:
            self._restore_total(total)

    def _restore_total(self, total: bytes) -> None:
        self.total = unpack_arrays(total)["total"].copy()

    @abstractmethod
    def _add_all(self, reports: list[Report]) -> None:
        """Add those that are valid to the sum, and their clients to `accepted`."""


class PlainTally(Tally):
    def __init__(self, round_: Round) -> None:
        super().__init__(round_)
        self.total: np.ndarray | int = 0

    def add_factors(self, clients: Sequence[int], clipped: Clipped) -> None:
        if self.round.protocol.verify and not (valid := clipped.within_bounds()).all():
            clients, clipped = np.asarray(clients)[valid].tolist(), clipped[valid]
        with np.errstate(invalid="ignore"):  # unverified factors can overflow, as unverified vectors can wrap
            self.total += clipped.total()
        self.accepted.update(clients)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.total += other.total

    def _add_all(self, reports: list[Report]) -> None:
        length = factor_bytes(self.round.shape)
        if factored := [report for report in reports if len(report.body) == length]:
            factors = unpack_factors([report.body for report in factored], self.round.bounds)
            self.add_factors([report.client for report in factored], factors)
        for report in reports:
            if len(report.body) != length:
                with suppress(ReportError):
                    self._add(report)

    def _add(self, report: Report) -> None:
        if len(report.body) != 8 * self.round.shape.size:
            raise ReportError("the report has the wrong length")
        vector = np.frombuffer(report.body, "<i8")
        if self.round.protocol.verify and not self.round.bounds.admits(vector):
            raise ReportError("the report is outside its bound")
        self.total += vector
        self.accepted.add(report.client)


class VouchedTally(Tally):
    """It counts a report once each of `verifiers` has vouched for it."""

    def __init__(self, round_: Round, verifiers: Sequence[Verifier]) -> None:
        super().__init__(round_)
        self.verifiers = verifiers
        self.vouchers: list[dict[int, bytes]] = [{} for _ in verifiers]

    def merge(self, other: Self) -> None:
        super().merge(other)
        for mine, theirs in zip(self.vouchers, other.vouchers, strict=True):
            mine.update(theirs)

    def saved_vouchers(self, client: int) -> bytes:
        return json.dumps([own.get(client, b"").hex() for own in self.vouchers]).encode()

    def restore(self, total: bytes | None, vouchers: Mapping[int, bytes]) -> None:
        super().restore(total, vouchers)
        for client, saved in vouchers.items():
            for kept, own in zip(self.vouchers, json.loads(saved), strict=True):
                kept[client] = bytes.fromhex(own)

    def _envelopes(self, reports: Iterable[Report], party: int) -> dict[int, bytes]:
        """One client's oversized envelope must not make a call that can never succeed."""
        envelopes = {report.client: report.envelope(party, len(self.verifiers)) for report in reports}
        return {client: own for client, own in envelopes.items() if len(own) <= ENVELOPE_ROOM}

    def _accept(self, client: int, vouchers: Sequence[dict[int, bytes]]) -> None:
        self.accepted.add(client)
        for kept, given in zip(self.vouchers, vouchers, strict=True):
            kept[client] = given[client]


class SharesTally(VouchedTally):
    def __init__(self, round_: Round, helpers: Sequence[Verifier], verify_key: bytes) -> None:
        super().__init__(round_, helpers)
        self.total: np.ndarray | int = 0
        self._verify_key = verify_key

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.total += other.total

    def _add_all(self, reports: list[Report]) -> None:
        sharing, shares, count = self.round.sharing, {}, len(self.verifiers)
        for report in reports:
            with suppress(ReportError):
                shares[report.client] = sharing.from_leader(report.body)
        readable = [report for report in reports if report.client in shares]
        own = {
            c: sharing.answer(s, challenge_key(self._verify_key, self.round, c)) for c, s in shares.items()
        }
        answers: list[dict[int, bytes]] = [*({} for _ in range(count)), own]
        vouchers: list[dict[int, bytes]] = [{}] * count
        # A helper vouches once it has all the others' answers. So the last is asked once, and the rest twice.
        for party in [*range(count), *range(count - 1)]:
            others = answers[:party] + answers[party + 1 :]
            known = {client: b"".join(other.get(client, b"") for other in others) for client in shares}
            envelopes = self._envelopes(readable, party)
            answers[party], vouchers[party] = self.verifiers[party].verify(self.round, envelopes, known)
        for client, share in shares.items():
            with suppress(ReportError):
                is_vouched = all(client in given for given in vouchers)
                if is_vouched and sharing.accepts([given.get(client, b"") for given in answers]):
                    self.total = plus(self.total, share.payload)
                    self._accept(client, vouchers)


class CkksTally(VouchedTally):
    def __init__(self, round_: Round, key_holder: Verifier) -> None:
        super().__init__(round_, [key_holder])
        self.total = round_.ckks.accumulator()

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.total.merge(other.total)

    def saved_total(self) -> bytes:
        return self.total.to_bytes()

    def _restore_total(self, total: bytes) -> None:
        self.total.add(total)

    def _add_all(self, reports: list[Report]) -> None:
        vouchers = self.verifiers[0].verify(self.round, self._envelopes(reports, 0), {}).vouchers
        for report in reports:
            if report.client in vouchers:
                with suppress(ReportError):
                    self.total.add(report.body)
                    self._accept(report.client, [vouchers])
