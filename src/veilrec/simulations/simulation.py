"""A whole federation on one machine: the server, its helpers or key holder, and every client."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from veilrec.aggregators.helper import Helper, HelperKeys
from veilrec.aggregators.key_holder import KeyHolder
from veilrec.aggregators.leader import Leader, leader_for
from veilrec.aggregators.robust import Detector, Robust
from veilrec.crypto import sealing, signing
from veilrec.crypto.randomness import Randomness
from veilrec.errors import require_extra
from veilrec.flower import Grid
from veilrec.models.spectral.counts import ItemCounts
from veilrec.privacy.accounting import Budget
from veilrec.privacy.guarantee import guarantee
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import Collector, require_cohort
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.server.app import GridCollector, run_server_app
from veilrec.simulations.hosting.direct import DirectCollector
from veilrec.simulations.hosting.grid import Nodes, PoolGrid
from veilrec.simulations.hosting.population import populate
from veilrec.simulations.hosting.workers import Workers, core_count
from veilrec.simulations.options import Settings, SplitOptions
from veilrec.training.job import protocol_for

Result = TypeVar("Result")

# Below this many users a worker takes longer to start than it saves.
_USERS_PER_WORKER = {"protocol": 800, "direct": 25_000}


def randomness_for(settings: SplitOptions) -> Randomness:
    return Randomness.secure() if settings.seed is None else Randomness.seeded(settings.seed)


class Simulation:
    """More clients, such as attackers, can be appended to `nodes` before `run`."""

    def __init__(self, users: Users, settings: Settings, budget: Budget) -> None:
        self.settings, self.randomness = settings, randomness_for(settings)
        self.protocol, self.leader = _aggregators(settings, budget, self.randomness)
        self.nodes = populate(users, settings, self.protocol, self.randomness.child("clients"))
        require_cohort(self.protocol, len(self.sizes))
        if settings.defense == "detector":
            self.leader = Detector(ItemCounts.name)
        elif settings.sees_updates:
            self.leader = Robust(settings.defense, settings.tolerated, self.sizes)

    @property
    def sizes(self) -> np.ndarray:
        """The number of users that each client holds. A client's id is its place here."""
        return np.concatenate([node.sizes for node in self.nodes])

    def run(self, work: Callable[[Collector], Result], progress: Progress | None = None) -> Result:
        """Run `work` in the ServerApp, with the nodes spread over worker processes."""
        settings, users = self.settings, self.sizes.sum()
        count = settings.workers or min(core_count(), math.ceil(users / _USERS_PER_WORKER[settings.sums]))
        # More BLAS threads would fight the workers for cores, and make seeded results depend on their number.
        with Workers[Nodes](self.nodes, count, settings.ray) as workers, threadpool_limits(1):
            if settings.sums == "direct":
                sources = _noise_sources(settings, self.randomness)
                return work(DirectCollector(self.nodes, workers, sources, progress or Progress()))
            return self.run_on(PoolGrid(self.nodes, workers), work, progress)

    def run_on(
        self, grid: Grid, work: Callable[[Collector], Result], progress: Progress | None = None
    ) -> Result:
        return run_server_app(grid, lambda own: work(GridCollector(own, self.leader, progress or Progress())))

    def guarantee(self, ledger: Ledger) -> dict[str, Any]:
        return guarantee(ledger, self.protocol, seeded=self.settings.seed is not None)


def _noise_sources(settings: Settings, randomness: Randomness) -> list[Randomness]:
    """One for each aggregator that adds noise, in the order server, helpers."""
    if settings.aggregation == "ckks":
        return [randomness.child("key holder")]
    helpers = settings.helpers if settings.aggregation == "shares" else 0
    return [randomness.child("server"), *(randomness.child("helper", index) for index in range(helpers))]


def _aggregators(
    settings: Settings, budget: Budget, randomness: Randomness
) -> tuple[ProtocolTerms, Leader[Any]]:
    silos, (first, *others) = settings.has_silos, _noise_sources(settings, randomness)
    if settings.aggregation == "ckks":
        if settings.sums == "protocol":
            require_extra("ckks", "--aggregation ckks")
        secret, public = signing.new_key_pair()
        protocol = protocol_for(settings, silos=silos, key_holder=public)
        return protocol, leader_for(
            protocol, first, b"", [KeyHolder(secret, protocol, Ledger(budget), first)]
        )
    pairs, verify_key = [sealing.new_key_pair() for _ in others], first.child("verify").key()
    protocol = protocol_for(settings, silos=silos, helper_keys=tuple(public for _, public in pairs))
    helpers = [
        Helper(HelperKeys(index, secret, verify_key), protocol, Ledger(budget), others[index])
        for index, (secret, _) in enumerate(pairs)
    ]
    return protocol, leader_for(protocol, first, verify_key, helpers)
