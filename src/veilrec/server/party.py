"""The limits that a helper or a key holder enforces for itself, whatever the server asks."""

import hashlib
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import require_cohort
from veilrec.privacy.reports import Enrolment
from veilrec.privacy.rounds import Protocol, Round


@dataclass
class Party:
    protocol: Protocol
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
