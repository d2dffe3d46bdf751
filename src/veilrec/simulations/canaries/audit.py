"""Train with canaries among the clients, and infer their membership from the released sums."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from veilrec.client.clients import Clients
from veilrec.data.dataset import Dataset, binary_matrix
from veilrec.data.split import Split
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.empirical import best_possible, lower_bound
from veilrec.privacy.private_sum import Collector, Turnout
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.simulations.canaries.options import CanarySettings
from veilrec.simulations.training import SimulatedTraining

# A member's raw contribution, in bounds. Clipping is all that brings it back to 1.
_OVERSIZE = 10.0
_BATCH = 512


def signatures(users: Users, shape: Shape) -> list[Term]:
    """For each user, factors of random signs whose terms have a norm of 1."""
    widths = [width for term in shape.terms for width in term]
    signs = np.split(np.where(users.uniform(sum(widths)) < 0.5, -1.0, 1.0), np.cumsum(widths)[:-1], axis=1)
    norm = np.sqrt(sum(rows * columns for rows, columns in shape.terms))
    return [Term(left / norm, right) for left, right in zip(signs[::2], signs[1::2], strict=True)]


@dataclass(frozen=True, eq=False)
class _WorstCase(Query):
    """Stands in for a user whose data gives the largest and most recognizable contribution."""

    name = "canary"
    form: Shape

    @property
    def shape(self) -> Shape:
        return self.form

    def contribute(self, users: Users) -> Contribution:
        return [Term(term.left * _OVERSIZE, term.right) for term in signatures(users, self.form)]


class Canaries(Clients):
    """Each takes part visibly. A non-member contributes nothing, which is the guarantee's neighbour."""

    def clipped(self, round_: Round, query: Query, rows: np.ndarray) -> Clipped:
        return super().clipped(round_, _WorstCase(query.shape), rows)


class _Adversary:
    """A collector that watches each release, knowing every real user's data and each canary's signature."""

    def __init__(self, collector: Collector, real: Sequence[Clients], canaries: Clients) -> None:
        self._collector, self._real, self._canaries = collector, real, canaries
        self.sizes, self.scores = collector.sizes, np.zeros(len(canaries.ids))

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> tuple[np.ndarray, Turnout]:
        total, turnout = self._collector.collect(round_, query, cohort)
        known = sum(
            node.clipped(round_, query, rows).total() for node in self._real for rows in _asked(node, cohort)
        )
        shape, unit = round_.shape, round_.bounds.unit
        parts = [part.reshape(len(part), -1) for part in shape.unflatten((total - known) / unit)]
        # Each round counts by its precision, against the claimed noise and the other canaries.
        noise = round_.release.noise_multiplier**2 * round_.protocol.noise_draws(len(cohort))
        variance = noise + len(self.scores) / shape.size
        for rows in _asked(self._canaries, cohort):
            terms = signatures(self._canaries.users[rows].reseeded(round_.index), shape)
            for term, part in zip(terms, parts, strict=True):
                other = term.left if shape.square else term.right
                self.scores[rows] += np.sum(term.left @ part * other, axis=1) / variance
        return total, turnout


def _asked(node: Clients, cohort: np.ndarray) -> Iterator[np.ndarray]:
    rows = np.flatnonzero(np.isin(node.ids, cohort))
    return (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH))


def audit_privacy(data: Dataset, settings: CanarySettings, progress: Progress) -> dict[str, Any]:
    count, first = settings.canaries, len(data.users)
    job = SimulatedTraining.of(Split(data, None), settings, publishes=False)
    simulation, ledger = job.simulation, job.training.ledger
    members = simulation.randomness.child("members").uniform(count) < 0.5
    ids = first + np.arange(count)
    # A member's history is any one item, and a non-member's is empty.
    histories = binary_matrix(np.zeros(members.sum()), members, len(data.catalogue))
    users = Users(histories, ids.astype(np.uint64))
    real = list(simulation.nodes)
    canaries = Canaries(
        ids, np.ones(count, int), users, simulation.protocol, simulation.randomness.child("canaries")
    )
    simulation.nodes.append(canaries)

    def watch(collector: Collector) -> np.ndarray:
        adversary = _Adversary(collector, real, canaries)
        job.training.run(adversary)
        return adversary.scores

    found = lower_bound(simulation.run(watch, progress), members, ledger.budget.delta, settings.confidence)
    return {
        "claimed": job.guarantee(),
        "epsilon_lower_bound": found,
        "refuted": found > ledger.spent,
        "best_possible_bound": best_possible(count, ledger.budget.delta, settings.confidence),
        "canaries": count,
        "confidence": settings.confidence,
        "settings": settings.stored(),
    }
