"""The aggregations of a deployment. Each closes a round in two steps, with a write to disk between them."""

import functools
import math
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from veilrec.aggregators.frames import Fields, by_client
from veilrec.aggregators.leader import Aggregation, Plain, T
from veilrec.aggregators.rpc import Channel
from veilrec.aggregators.tallies import CkksTally, PlainTally, SharesTally
from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError, ReportError, SettingsError, UnreachableError
from veilrec.privacy.journal import as_array
from veilrec.privacy.rounds import Round
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import JobOptions
from veilrec.protocol.reports import ENVELOPE_ROOM

_RETRY_SECONDS = 0.2


class Peer:
    """A helper or a key holder. Every call is safe to repeat, and is repeated until it gets a verdict."""

    def __init__(self, home: PartyFolder, channel: Channel, patience: float) -> None:
        self._log, self._channel, self._patience = home.log, channel, patience

    def call(self, method: str, round_: Round, **fields: Any) -> bytes:
        deadline, complaint = math.inf, ""
        while True:
            try:
                return self._channel.call(method, round_, **fields)
            except UnreachableError as error:
                deadline = min(deadline, time.monotonic() + self._patience)
                if str(error) != complaint:
                    complaint = str(error)
                    self._log("waiting", round=round_.key, reason=complaint)
                if time.monotonic() >= deadline:
                    raise UnreachableError(f"{error}; repeat the command to resume") from error
                time.sleep(_RETRY_SECONDS)

    def release(self, round_: Round, **fields: Any) -> np.ndarray:
        total = self.call("release", round_, **fields)
        if len(total) != 8 * round_.shape.size:
            raise RefusedError(f"{self._channel.address} released something that is not the round's sum")
        return np.frombuffer(total, "<i8")


def _envelope(content: bytes) -> np.ndarray:
    """One client's oversized envelope must not become a call that can never succeed."""
    if len(content) > ENVELOPE_ROOM:
        raise ReportError("the envelope is too long")
    return as_array(content)


class RemoteVerifier:
    """Stands in for a helper's tally, and collects its vouchers."""

    def __init__(self, peer: Peer, round_: Round) -> None:
        self._peer, self._round = peer, round_
        self._envelope = as_array(b"")
        self.vouchers: dict[int, bytes] = {}

    def examine(self, client: int, envelope: bytes) -> bytes:
        self._envelope = _envelope(envelope)
        return self._peer.call("examine", self._round, client=client, envelope=self._envelope)

    def accept(self, client: int, other_answers: Sequence[bytes]) -> None:
        fields = {"client": client, "envelope": self._envelope, "answers": list(map(as_array, other_answers))}
        self.vouchers[client] = self._peer.call("vouch", self._round, **fields)


class Durable(Aggregation[T]):
    def __init__(self, home: PartyFolder, peers: Sequence[Peer]) -> None:
        self._home, self.peers = home, peers

    @abstractmethod
    def close(self, tally: T) -> Fields:
        """The cohort and the server's part of its sum: all that `finish` needs, and safe to store."""

    @abstractmethod
    def finish(self, round_: Round, closed: Fields) -> np.ndarray:
        """The noisy sum. It is the same however often this is called."""

    def counted(self, closed: Fields) -> set[int] | None:
        """The clients of `closed`, if a revocation can still make `finish` reject it."""
        return None

    def release(self, tally: T) -> np.ndarray:
        return self.finish(tally.round, self.close(tally))


class DurablePlain(Durable[PlainTally]):
    def open(self, round_: Round) -> PlainTally:
        return PlainTally(round_)

    def close(self, tally: PlainTally) -> Fields:
        return {"total": Plain(Randomness.secure()).release(tally)}

    def finish(self, round_: Round, closed: Fields) -> np.ndarray:
        return closed["total"]


class RemoteShares(Durable[SharesTally[RemoteVerifier]]):
    def open(self, round_: Round) -> SharesTally[RemoteVerifier]:
        return SharesTally(
            round_, self._home.keys.verify, [RemoteVerifier(peer, round_) for peer in self.peers]
        )

    def close(self, tally: SharesTally[RemoteVerifier]) -> Fields:
        return {
            "share": tally.total + tally.round.aggregator_noise(Randomness.secure()),
            "vouchers": [
                by_client({client: own.vouchers[client] for client in tally.accepted})
                for own in tally.helpers
            ],
        }

    def finish(self, round_: Round, closed: Fields) -> np.ndarray:
        asked = zip(self.peers, closed["vouchers"], strict=True)
        return sum((peer.release(round_, vouchers=vouchers) for peer, vouchers in asked), closed["share"])


class RemoteEncrypted(Durable[CkksTally]):
    def round_key(self, round_: Round) -> bytes:
        return self.peers[0].call("round_key", round_)

    def open(self, round_: Round) -> CkksTally:
        return CkksTally(round_, functools.partial(self._check_token, round_))

    def close(self, tally: CkksTally) -> Fields:
        return {"tokens": by_client(tally.tokens), "ciphertext": as_array(tally.total.to_bytes())}

    def finish(self, round_: Round, closed: Fields) -> np.ndarray:
        return self.peers[0].release(round_, **closed)

    def counted(self, closed: Fields) -> set[int]:
        clients, _, _ = closed["tokens"]
        return set(clients.tolist())

    def _check_token(self, round_: Round, client: int, token: bytes) -> None:
        self.peers[0].call("check_token", round_, client=client, token=_envelope(token))


def durable_aggregation(home: PartyFolder, options: JobOptions) -> Durable[Any]:
    cards = home.federation.aggregators
    addresses = options.aggregator or [card.address for card in cards]
    if len(addresses) != len(cards):
        raise SettingsError(f"this federation needs {len(cards)} --aggregator addresses, in its own order")
    peers = [
        Peer(home, Channel(home, card, address), options.patience)
        for card, address in zip(cards, addresses, strict=True)
    ]
    kinds: dict[str, type[Durable[Any]]] = {
        "plain": DurablePlain,
        "shares": RemoteShares,
        "ckks": RemoteEncrypted,
    }
    return kinds[home.federation.protocol.aggregation](home, peers)
