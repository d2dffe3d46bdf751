"""The server's running sum under each aggregation. Reports stream through, and none is kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Generic, Protocol, Self, TypeVar, cast

import numpy as np

from veilrec.aggregators.helper import HelperTally, challenge_key
from veilrec.errors import RefusedError, ReportError
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.rounds import Round
from veilrec.protocol.reports import Report, factor_bytes, unpack_factors


class Verifier(Protocol):
    """A helper's part in checking a round's reports: its tally, or a stand-in for a remote one."""

    def examine(self, client: int, envelope: bytes) -> bytes: ...

    def accept(self, client: int, other_answers: Sequence[bytes]) -> None: ...


V = TypeVar("V", bound=Verifier)


class Tally(ABC):
    """A round's sum, or a part that `merge` joins to the rest. A rejected report changes only `rejected`."""

    def __init__(self, round_: Round) -> None:
        self.round = round_
        self.accepted: set[int] = set()
        self.rejected = self.received_bytes = 0

    def add(self, reports: Sequence[Report], asked: Collection[int]) -> None:
        expected = set(asked) - self.accepted
        fresh = {report.client: report for report in reversed(reports) if report.client in expected}
        before = len(self.accepted)
        self._add_all(list(fresh.values()))
        self.rejected += len(reports) - (len(self.accepted) - before)
        self.received_bytes += sum(len(report.body) + len(report.envelopes) for report in reports)

    def merge(self, other: Self) -> None:
        if self.accepted & other.accepted:
            raise RefusedError("two parts of a round hold the same client")
        self.accepted |= other.accepted
        self.rejected += other.rejected
        self.received_bytes += other.received_bytes

    def _add_all(self, reports: list[Report]) -> None:
        for report in reports:
            try:
                self._add(report)
            except ReportError:
                continue
            self.accepted.add(report.client)

    @abstractmethod
    def _add(self, report: Report) -> None:
        """Add one report, or raise ReportError with the sum untouched."""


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
        super()._add_all([report for report in reports if len(report.body) != length])

    def _add(self, report: Report) -> None:
        if len(report.body) != 8 * self.round.shape.size:
            raise ReportError("the report has the wrong length")
        vector = np.frombuffer(report.body, "<i8")
        if self.round.protocol.verify and not self.round.bounds.admits(vector):
            raise ReportError("the report is outside its bound")
        self.total += vector


class SharesTally(Tally, Generic[V]):
    def __init__(self, round_: Round, verify_key: bytes, helpers: Sequence[V]) -> None:
        super().__init__(round_)
        self.total: np.ndarray | int = 0
        self.helpers, self._verify_key = helpers, verify_key

    def merge(self, other: Self) -> None:
        """Only a simulation splits a round, and its helpers' tallies are at hand."""
        super().merge(other)
        self.total += other.total
        for mine, theirs in zip(self.helpers, other.helpers, strict=True):
            cast(HelperTally, mine).merge(cast(HelperTally, theirs))

    def _add(self, report: Report) -> None:
        sharing, client = self.round.sharing, report.client
        share = sharing.from_leader(report.body)
        answers = [
            helper.examine(client, report.envelope(index, len(self.helpers)))
            for index, helper in enumerate(self.helpers)
        ]
        answers.append(sharing.answer(share, challenge_key(self._verify_key, self.round, client)))
        if not sharing.accepts(answers):
            raise ReportError("the report is outside its bound")
        for index, helper in enumerate(self.helpers):
            helper.accept(client, answers[:index] + answers[index + 1 :])
        self.total += share.payload


class CkksTally(Tally):
    """`check_token` raises ReportError for a client that the key holder would not count."""

    def __init__(self, round_: Round, check_token: Callable[[int, bytes], object]) -> None:
        super().__init__(round_)
        self._check_token = check_token
        self.tokens: dict[int, bytes] = {}
        self.total = round_.ckks.accumulator()

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.tokens |= other.tokens
        self.total.merge(other.total)

    def _add(self, report: Report) -> None:
        self._check_token(report.client, report.envelopes)
        self.total.add(report.body)
        self.tokens[report.client] = report.envelopes
