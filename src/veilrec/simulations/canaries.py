"""Train with canaries among the clients, and infer their membership from the released sums.

The test is that of Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run" (2023).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

from veilrec.client.clients import Clients
from veilrec.data.dataset import Dataset, binary_matrix
from veilrec.data.split import Split
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.private_sum import Collector, Turnout
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.simulations.options import CanarySettings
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
        variance = noise + np.isin(self._canaries.ids, cohort).sum() / shape.size
        for rows in _asked(self._canaries, cohort):
            # Zero is halfway between a member and none, so canaries compare whichever rounds they were in.
            self.scores[rows] -= 0.5 / variance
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


# The guesser may abstain. These shares of the surest guesses are each tested, with a Bonferroni correction.
_GUESSED = (0.02, 0.1, 0.3, 1.0)
_LARGEST_EPSILON = 30.0


def lower_bound(scores: np.ndarray, members: np.ndarray, delta: float, confidence: float) -> float:
    """Each canary was a member by a fair coin. A higher score is a surer guess that it was."""
    ranked = members[np.argsort(scores, kind="stable")]
    significance = (1 - confidence) / len(_GUESSED)
    bounds = []
    for share in _GUESSED:
        half = max(1, int(share * len(ranked) / 2))
        right = int(np.sum(~ranked[:half]) + np.sum(ranked[-half:]))
        bounds.append(_refuted_epsilon(len(ranked), 2 * half, right, delta, significance))
    return max(bounds)


def best_possible(canaries: int, delta: float, confidence: float) -> float:
    """The bound if every guess were right. A claim above it cannot be tested with so few canaries."""
    members = np.arange(canaries) >= canaries // 2
    return lower_bound(members.astype(float), members, delta, confidence)


def _refuted_epsilon(canaries: int, guesses: int, right: int, delta: float, significance: float) -> float:
    """The largest epsilon under which so many right guesses would be too unlikely."""

    def surprise(epsilon: float) -> float:
        at_least = binom.sf(right - 1 - np.arange(right + 1), guesses, expit(epsilon))
        slope = np.max((at_least[1:] - at_least[0]) / np.arange(1, right + 1), initial=0)
        return at_least[0] + 2 * canaries * delta * slope - significance

    return 0.0 if surprise(0) >= 0 else float(brentq(surprise, 0, _LARGEST_EPSILON))
