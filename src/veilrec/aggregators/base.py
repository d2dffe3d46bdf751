"""The limits that a helper or a key holder enforces for itself, whatever the server asks."""

import hashlib
import hmac
import threading
from collections.abc import Callable, Collection, Mapping
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from veilrec.aggregators.members import Members
from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError
from veilrec.privacy.journal import Journal, as_array
from veilrec.privacy.ledger import Ledger, json_number
from veilrec.privacy.private_sum import require_cohort
from veilrec.privacy.rounds import ProtocolTerms, Round
from veilrec.protocol.federation import NEWCOMER
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import MAX_CLIENTS

ByClient = Mapping[int, bytes]
MAC_BYTES = 32


class Verdicts(NamedTuple):
    answers: dict[int, bytes]
    vouchers: dict[int, bytes]


class Verifier(Protocol):
    """A helper or a key holder, in this process or over gRPC, or its delegate in a simulation's worker."""

    def verify(self, round_: Round, envelopes: ByClient, answers: ByClient) -> Verdicts: ...


def voucher_for(sealing_key: bytes, round_: Round, client: int, sealed: bytes) -> bytes:
    key = hmac.digest(sealing_key, b"veilrec voucher", "sha256")
    return hmac.digest(key, round_.context(client) + sealed, "sha256") + sealed


def pack(contents: ByClient) -> list[np.ndarray]:
    """The clients, where each one's bytes end, and those bytes: how they are sent and stored."""
    ends = np.cumsum([len(content) for content in contents.values()], dtype=np.int64)
    return [np.array(list(contents), np.int64), ends, as_array(b"".join(contents.values()))]


def unpack(clients: np.ndarray, ends: np.ndarray, joined: np.ndarray) -> dict[int, bytes]:
    if not len(clients) == len(ends) <= MAX_CLIENTS:
        raise RefusedError("the message is malformed: it has too many clients, or not one end for each")
    if (clients < 0).any() or (ends < np.append(0, ends[:-1])).any():
        raise RefusedError("the message is malformed: it has a negative client, or ends that do not ascend")
    whole = joined.tobytes()
    parts = (whole[start:end] for start, end in pairwise([0, *ends.tolist()]))
    return dict(zip(clients.tolist(), parts, strict=True))


class Aggregator:
    """With a `folder` it is deployed: it goes by the federation's terms and enrolment, and keeps a log."""

    def __init__(
        self, protocol: ProtocolTerms, ledger: Ledger, randomness: Randomness, folder: PartyFolder | None
    ) -> None:
        self.protocol, self.ledger, self.randomness, self._folder = protocol, ledger, randomness, folder
        self.journal = folder.journal("rounds") if folder else Journal()
        self._lock = threading.Lock()
        self._admitted: Round | None = None
        self.enrolment = Members(folder) if folder else None

    def check(self, round_: Round) -> None:
        """Lets the server learn of a refusal before any device has paid for the round."""
        if not self.protocol.agrees(round_.protocol):
            raise RefusedError("the round's federation, protocol or keys are not the ones agreed")
        if self._folder:
            self._folder.federation.admit(round_, self.ledger, [NEWCOMER])
        self._admitted = round_

    def update(self, terms: bytes) -> None:
        if self._folder and self._folder.update(terms):
            self.protocol, self._admitted = self._folder.federation.protocol, None

    def _admit(self, round_: Round) -> None:
        """`check`, once for a run of calls about one round."""
        if round_ is not self._admitted:
            self.check(round_)

    def _release_once(
        self, round_: Round, clients: Collection[int], add_noise: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Charge, draw noise and record, once a round. The same request again gets the same answer.

        Two cohorts would reveal their difference, and two draws of noise would average out.
        """
        self.check(round_)
        with self._lock:
            if (entry := self.journal.get(round_.key)) is None:
                # Only the last round charged can have been cut off before its answer was stored.
                if round_.key in list(self.ledger.charges)[:-1]:
                    raise RefusedError(f"round {round_.index} was already released, and its answer is gone")
                require_cohort(self.protocol, len(clients))
                if len(clients) > round_.cohort:
                    raise RefusedError(f"round {round_.index} has more reports than it was planned for")
                payers = clients if self.enrolment is None else self.enrolment.payers(clients)
                if self._folder:
                    self._folder.federation.admit(round_, self.ledger, payers)
                self.ledger.charge(round_.key, round_.charge.by(payers))
                total = add_noise(round_.aggregator_noise(self.randomness))
                self.journal.put(
                    round_.key, entry := {"request": _id(round_.digest, clients), "total": total}
                )
                self.journal.discard(f"{round_.task}-{round_.index - 1}")
        if entry["request"] not in (_id(own, clients) for own in (round_.digest, round_.unbound_digest)):
            raise RefusedError(f"round {round_.index} was already released, for another cohort")
        if self._folder:
            fields = {"name": round_.release.name, "accepted": len(clients), "digest": digest(entry["total"])}
            self._folder.log("released", round=round_.key, **fields, epsilon=json_number(self.ledger.spent))
        return entry["total"]


def _id(round_digest: bytes, clients: Collection[int]) -> str:
    return hashlib.sha256(round_digest + np.array(sorted(clients), "<u8").tobytes()).hexdigest()


def digest(total: np.ndarray) -> str:
    """Lets a log show that a round has had one answer only."""
    return hashlib.sha256(total.tobytes()).hexdigest()
