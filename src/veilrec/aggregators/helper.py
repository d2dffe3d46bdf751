"""A helper: the aggregator whose honesty keeps the guarantee when the server is dishonest.

For each report that passes, it gives the server a voucher: the sealed seed under a MAC that only it can
make. The server hands the vouchers back to ask for the sum.
"""

import functools
import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from veilrec.aggregators.frames import ByClient, Bytes, Method
from veilrec.aggregators.party import Party, Service
from veilrec.crypto import sealing
from veilrec.crypto.shares import Share
from veilrec.errors import ReportError
from veilrec.privacy.rounds import Round
from veilrec.protocol.federation import FEDERATION
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.keys import ClientId
from veilrec.protocol.reports import Enrolment, check_envelope, envelope_context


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


_MAC_BYTES = 32


class HelperService(Service):
    def __init__(self, home: PartyFolder) -> None:
        super().__init__(home)
        federation, secret = home.federation, home.keys.sealing
        index = federation.aggregators.index(home.card)
        verify_key = federation.verify_key(home.path / FEDERATION, index, secret)
        self._keys = HelperKeys(index, secret, verify_key)
        self._voucher_key = hmac.digest(secret, b"veilrec voucher", "sha256")
        self._answer = functools.lru_cache(maxsize=1)(self._compute_answer)

    def methods(self) -> dict[str, Method]:
        return {call.__name__: call for call in (self.check, self.examine, self.vouch, self.release)}

    def examine(self, round_: Round, client: ClientId, envelope: Bytes) -> bytes:
        """The challenge follows from the round, the client and a pinned key, so it is always the same."""
        return self._answer(round_, client, self._sealed(round_, client, envelope))

    def vouch(self, round_: Round, client: ClientId, envelope: Bytes, answers: list[Bytes]) -> bytes:
        sealed = self._sealed(round_, client, envelope)
        answer = self._answer(round_, client, sealed)
        if not round_.sharing.accepts([answer, *answers]):
            raise ReportError("the report is outside its bound")
        return self._mac(round_, client, sealed) + sealed

    def release(self, round_: Round, vouchers: ByClient) -> bytes:
        self.check(round_)
        if (answer := self.party.answer(round_, vouchers)) is not None:
            return self.released(round_, len(vouchers), answer)
        seeds = {}
        for client, voucher in vouchers.items():
            seeds[client] = sealed = voucher[_MAC_BYTES:]
            if not hmac.compare_digest(voucher[:_MAC_BYTES], self._mac(round_, client, sealed)):
                raise ReportError("a report has not been verified for this round")

        def total() -> np.ndarray:
            payloads = np.zeros(round_.shape.size, np.int64)
            for client, sealed in seeds.items():
                payloads += self._keys.share(round_, client, sealed).payload
            return payloads

        return self.released(round_, len(seeds), self.party.release(round_, seeds, total))

    def _sealed(self, round_: Round, client: int, envelope: bytes) -> bytes:
        self.admit(round_)
        context = envelope_context(round_, client, self._keys.index)
        return check_envelope(envelope, context, client, self.party.enrolment)

    def _compute_answer(self, round_: Round, client: int, sealed: bytes) -> bytes:
        key = challenge_key(self._keys.verify_key, round_, client)
        return round_.sharing.answer(self._keys.share(round_, client, sealed), key)

    def _mac(self, round_: Round, client: int, sealed: bytes) -> bytes:
        return hmac.digest(self._voucher_key, round_.context(client) + sealed, "sha256")
