"""Private sums that are planned, bounded and calibrated as usual, but that nobody is asked for."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from veilrec.models.spectral.queries import ItemCounts
from veilrec.privacy.accounting import Budget
from veilrec.privacy.contribution import Shape
from veilrec.privacy.dry_run import NoRounds
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import NoisySum, PrivateSum, Turnout, require_cohort
from veilrec.privacy.query import Query
from veilrec.privacy.release import Release
from veilrec.privacy.rounds import Protocol
from veilrec.simulations.hosting.direct import download_bytes, upload_bytes
from veilrec.simulations.planning.options import Population
from veilrec.simulations.settings import Settings

# The k-th most popular item has users in proportion to 1 / (k + items * this), as in many catalogues.
_FLAT_SHARE = 0.01


@dataclass(frozen=True)
class Step:
    """A kind of round. Bytes are those of a client who is asked."""

    name: str
    noise_multiplier: float
    noise_std: float | None
    entries: int
    clients: int
    bytes_up: int
    bytes_down: int


class Rehearsal(PrivateSum):
    """Item counts come from an assumed popularity. Other sums have no parts, so they must not be read."""

    def __init__(
        self, population: Population, settings: Settings, protocol: Protocol, budget: Budget
    ) -> None:
        silos = settings.silos
        clients = silos or population.users
        each, larger = divmod(population.users, clients)
        sizes = each + (np.arange(clients) < larger) if silos else np.broadcast_to(np.int8(1), clients)
        super().__init__(
            NoRounds(sizes), protocol, Ledger(budget), task="0" * 16, participation=settings.participation
        )
        self.steps: Counter[Step] = Counter()
        self._population, self._rng = population, np.random.default_rng(0)

    @property
    def users(self) -> int:
        return max(1, round(self._population.users * self._participation))

    def note(
        self, release: Release, shape: Shape, broadcast: bytes, fraction: float = 1.0, times: int = 1
    ) -> float:
        """Record `times` rounds, and return the deviation of the noise in each entry of their sums."""
        cohort = self._cohort_size(fraction)
        require_cohort(self.protocol, cohort)
        round_ = self._plan(shape, release, cohort)
        noise = self._noise_std(release.noise_multiplier, cohort) * round_.limit / round_.bounds.unit
        step = Step(
            name=release.name,
            noise_multiplier=release.noise_multiplier,
            noise_std=None if round_.is_sampled else noise,
            entries=shape.size,
            clients=cohort,
            bytes_up=upload_bytes(round_),
            bytes_down=download_bytes(round_, broadcast),
        )
        self.steps[step] += times
        return noise

    def release_of(self, name: str, share: float) -> Release:
        return Release(
            name=name, noise_multiplier=self._noise_multiplier(share), mechanism=self.protocol.mechanism
        )

    def _release(self, query: Query, release: Release, fraction: float, delta: float = 0.0) -> NoisySum:
        noise = self.note(release, query.shape, query.encode(), fraction)
        parts = [self._counts(query.ceiling, noise)] if isinstance(query, ItemCounts) else []
        return NoisySum(parts, noise, Turnout(accepted=self.clients, users=self.users))

    def _counts(self, ceiling: float, noise: float) -> np.ndarray:
        items = self._population.items
        length = min(self._population.history_length, items / 2)
        shares = 1 / (np.arange(1, items + 1) + _FLAT_SHARE * items)
        holders = self.users * np.minimum(1, length * shares / shares.sum())
        return holders * min(ceiling, length**-0.5) + self._rng.normal(0, noise, items)
