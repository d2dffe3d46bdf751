"""Sums over users in memory, with no clients or workers. Benchmarks and tests drive a trainer with them."""

import numpy as np

from veilrec.crypto.randomness import Randomness
from veilrec.privacy.accounting import Budget
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum, Turnout
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import ProtocolTerms, Round
from veilrec.privacy.users import Users


class MemoryCollector:
    def __init__(self, users: Users, randomness: Randomness) -> None:
        self.sizes = np.ones(len(users), int)
        self._users, self._randomness = users, randomness

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> tuple[np.ndarray, Turnout]:
        total = round_.noise(self._randomness.child(round_.index), round_.protocol.noise_draws(len(cohort)))
        for start in range(0, len(cohort), 2048):
            users = self._users[cohort[start : start + 2048]].reseeded(round_.index)
            total += query.clipped(users, round_.bounds).total()
        return total, Turnout(accepted=len(cohort), users=len(cohort))


def direct_sums(users: Users, epsilon: float, *, seed: int = 0, delta: float = 1e-5) -> PrivateSum:
    """Seeded sums with the noise of a server and one helper, for experiments."""
    protocol = ProtocolTerms(helper_keys=(bytes(32),))
    return PrivateSum(
        MemoryCollector(users, Randomness.seeded(seed)), protocol, Ledger(Budget(epsilon, delta))
    )
