"""A helper: the aggregator whose honesty keeps the guarantee when the server is dishonest."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from veilrec.crypto import sealing
from veilrec.crypto.shares import Share
from veilrec.errors import ReportError
from veilrec.privacy.reports import Enrolment, check_envelope, envelope_context
from veilrec.privacy.rounds import Round
from veilrec.server.party import Party


def challenge_key(verify_key: bytes, round_: Round, client: int) -> bytes:
    """Fixed by the context that a seed is sealed to: answers to two challenges would reveal the report."""
    return hmac.digest(verify_key, round_.context(client), "sha256")


@dataclass(frozen=True)
class HelperKeys:
    index: int
    sealing_key: bytes = field(repr=False)
    verify_key: bytes = field(repr=False)
    """Shared by the aggregators, and hidden from clients."""

    def share(self, round_: Round, client: int, sealed: bytes) -> Share:
        context = envelope_context(round_, client, self.index)
        return round_.sharing.from_seed(sealing.unseal(self.sealing_key, sealed, context))


class HelperTally:
    """A helper's running sum for one round, or for a part of one."""

    def __init__(self, round_: Round, keys: HelperKeys, enrolment: Enrolment | None) -> None:
        self.round, self._keys, self._enrolment = round_, keys, enrolment
        self.accepted: set[int] = set()
        self.total: np.ndarray | int = 0
        self._examined: tuple[int, Share, bytes] | None = None

    def examine(self, client: int, envelope: bytes) -> bytes:
        """This helper's answer to the report's proof."""
        if client in self.accepted:
            raise ReportError("the client has already reported")
        context = envelope_context(self.round, client, self._keys.index)
        share = self._keys.share(
            self.round, client, check_envelope(envelope, context, client, self._enrolment)
        )
        answer = self.round.sharing.answer(share, challenge_key(self._keys.verify_key, self.round, client))
        self._examined = client, share, answer
        return answer

    def accept(self, client: int, other_answers: Sequence[bytes]) -> None:
        """Add the report just examined, if the other aggregators' answers complete its proof."""
        if self._examined is None or self._examined[0] != client:
            raise ReportError("the report has not been examined")
        (_, share, answer), self._examined = self._examined, None
        if not self.round.sharing.accepts([answer, *other_answers]):
            raise ReportError("the report is outside its bound")
        self.total += share.payload
        self.accepted.add(client)

    def merge(self, other: Self) -> None:
        self.accepted |= other.accepted
        self.total += other.total

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_examined": None}


@dataclass
class Helper:
    keys: HelperKeys
    party: Party

    def open(self, round_: Round) -> HelperTally:
        self.party.check(round_)
        return HelperTally(round_, self.keys, self.party.enrolment)

    def release(self, tally: HelperTally) -> np.ndarray:
        """The helper's share of the sum, with the full noise."""
        return self.party.release(tally.round, tally.accepted, lambda: np.asarray(tally.total))
