"""The leader: how the server opens and closes a round under each aggregation.

Its peers, the helpers or the key holder, are objects in this process or `rpc.Remote` ones with their calls.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from veilrec.aggregators.base import pack, unpack
from veilrec.aggregators.tallies import CkksTally, PlainTally, SharesTally, Tally
from veilrec.crypto.randomness import Randomness
from veilrec.privacy.journal import as_array
from veilrec.privacy.rounds import ProtocolTerms, Round

T = TypeVar("T", bound=Tally)
Closed = dict[str, Any]
"""The cohort and the server's part of its sum: all that `finish` needs, and safe to store."""


class Leader(ABC, Generic[T]):
    peers: Sequence[Any] = ()

    def round_key(self, round_: Round) -> bytes:
        """What clients need, beside the round, to make a report."""
        return b""

    def open(self, round_: Round) -> T:
        """An empty tally."""
        return self._tally(round_, self.peers)

    def open_part(self, round_: Round) -> T:
        """An empty tally that a simulation can fill in another process, and then `merge`."""
        return self._tally(round_, [peer.delegate(round_) for peer in self.peers])

    def merge(self, tally: T, part: T) -> None:
        tally.merge(part)

    @abstractmethod
    def close(self, tally: T) -> Closed: ...

    def finish(self, round_: Round, closed: Closed) -> np.ndarray:
        """The noisy sum, as a flat vector of integers. It is the same however often this is called."""
        return closed["total"]

    def release(self, tally: T) -> np.ndarray:
        return self.finish(tally.round, self.close(tally))

    @abstractmethod
    def _tally(self, round_: Round, verifiers: Sequence[Any]) -> T: ...


@dataclass
class PlainLeader(Leader[PlainTally]):
    randomness: Randomness

    def _tally(self, round_: Round, verifiers: Sequence[Any]) -> PlainTally:
        return PlainTally(round_)

    def close(self, tally: PlainTally) -> Closed:
        return {"total": tally.total + tally.round.aggregator_noise(self.randomness)}


@dataclass
class SharesLeader(Leader[SharesTally]):
    randomness: Randomness
    verify_key: bytes = field(repr=False)
    peers: Sequence[Any] = ()

    def _tally(self, round_: Round, verifiers: Sequence[Any]) -> SharesTally:
        return SharesTally(round_, verifiers, self.verify_key)

    def merge(self, tally: SharesTally, part: SharesTally) -> None:
        tally.merge(part)
        for helper, delegate in zip(self.peers, part.verifiers, strict=True):
            helper.verifier(tally.round).merge(delegate)

    def close(self, tally: SharesTally) -> Closed:
        share = tally.round.sharing.flat(tally.total) + tally.round.aggregator_noise(self.randomness)
        return {"share": share, "vouchers": list(map(pack, tally.vouchers))}

    def finish(self, round_: Round, closed: Closed) -> np.ndarray:
        asked = zip(self.peers, closed["vouchers"], strict=True)
        totals = (helper.release(round_, unpack(*own)) for helper, own in asked)
        return round_.sharing.reduce(sum(totals, closed["share"]))


@dataclass
class CkksLeader(Leader[CkksTally]):
    peers: Sequence[Any] = ()

    def round_key(self, round_: Round) -> bytes:
        return self.peers[0].round_key(round_)

    def _tally(self, round_: Round, verifiers: Sequence[Any]) -> CkksTally:
        return CkksTally(round_, *verifiers)

    def close(self, tally: CkksTally) -> Closed:
        return {"tokens": pack(*tally.vouchers), "ciphertext": as_array(tally.total.to_bytes())}

    def finish(self, round_: Round, closed: Closed) -> np.ndarray:
        return self.peers[0].release(round_, unpack(*closed["tokens"]), closed["ciphertext"].tobytes())


def leader_for(
    protocol: ProtocolTerms, randomness: Randomness, verify_key: bytes, peers: Sequence[Any]
) -> Leader[Any]:
    if protocol.aggregation == "shares":
        return SharesLeader(randomness, verify_key, peers)
    return CkksLeader(peers) if protocol.aggregation == "ckks" else PlainLeader(randomness)
