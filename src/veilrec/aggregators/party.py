"""The limits that a helper or a key holder enforces for itself, whatever the server asks."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from veilrec.aggregators.frames import Method
from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger, json_number
from veilrec.privacy.private_sum import require_cohort
from veilrec.privacy.rounds import ProtocolTerms, Round
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.reports import Enrolment


@dataclass
class Party:
    protocol: ProtocolTerms
    ledger: Ledger
    randomness: Randomness
    journal: Journal = field(default_factory=Journal)
    enrolment: Enrolment | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def check(self, round_: Round) -> None:
        if round_.protocol != self.protocol:
            raise RefusedError("the round's federation, protocol or keys are not the ones agreed")

    def answer(self, round_: Round, clients: Collection[int]) -> np.ndarray | None:
        """The stored answer, if this round has been released."""
        if (entry := self.journal.get(round_.key)) is None:
            return None
        if entry["request"] not in (_request(own, clients) for own in (round_.digest, round_.unbound_digest)):
            raise RefusedError(f"round {round_.index} was already released, for another cohort")
        return entry["total"]

    def release(self, round_: Round, clients: Collection[int], total: Callable[[], np.ndarray]) -> np.ndarray:
        return self.release_with_noise(round_, clients, lambda noise: total() + noise)

    def release_with_noise(
        self, round_: Round, clients: Collection[int], noisy_total: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Charge, draw noise and record, once a round. The same request again gets the same answer.

        Two cohorts would reveal their difference, and two draws of noise would average out.
        """
        self.check(round_)
        with self._lock:
            if (total := self.answer(round_, clients)) is not None:
                return total
            # Only the last round charged can have been cut off before its answer was stored.
            if round_.key in list(self.ledger.charges)[:-1]:
                raise RefusedError(f"round {round_.index} was already released, and its answer is gone")
            require_cohort(self.protocol, len(clients))
            if len(clients) > round_.cohort:
                raise RefusedError(f"round {round_.index} has more reports than it was planned for")
            self.ledger.charge(round_.key, round_.charge)
            total = noisy_total(round_.aggregator_noise(self.randomness))
            self.journal.put(round_.key, {"request": _request(round_.digest, clients), "total": total})
            self.journal.discard(f"{round_.task}-{round_.index - 1}")
        return total


def _request(digest: bytes, clients: Collection[int]) -> str:
    return hashlib.sha256(digest + np.array(sorted(clients), "<u8").tobytes()).hexdigest()


def digest(total: np.ndarray) -> str:
    """Lets a log show that a round has had one answer only."""
    return hashlib.sha256(total.tobytes()).hexdigest()


class Service(ABC):
    def __init__(self, home: PartyFolder) -> None:
        self._home = home
        self.party = Party(home.federation.protocol, home.ledger, Randomness.secure(), home.journal("rounds"))
        self._admitted: Round | None = None

    @abstractmethod
    def methods(self) -> dict[str, Method]:
        """Those that the server may call."""

    def check(self, round_: Round) -> bytes:
        """Lets the server learn of a refusal before any device has paid for the round."""
        self._home.federation.admit(round_, self._home.ledger)
        self._admitted = round_
        return b""

    def admit(self, round_: Round) -> None:
        """`check`, once for a run of calls about one round, and take up any change to the enrolment."""
        if round_ is not self._admitted:
            self.check(round_)
        self.party.enrolment = self._home.enrolment().signing_keys

    def released(self, round_: Round, reports: int, total: np.ndarray) -> bytes:
        spent = json_number(self._home.ledger.spent)
        fields = {"name": round_.release.name, "accepted": reports, "digest": digest(total), "epsilon": spent}
        self._home.log("released", round=round_.key, **fields)
        return total.astype("<i8").tobytes()
