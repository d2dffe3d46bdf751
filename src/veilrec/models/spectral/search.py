"""Rounds of item pairs, each aimed by the fit to those before it."""

import math
from typing import Any

import numpy as np

from veilrec.models.base import Task
from veilrec.models.spectral.checks import is_possible
from veilrec.models.spectral.counts import Counts, ItemPairs
from veilrec.models.spectral.evidence import Evidence, centring, whitening
from veilrec.models.spectral.fitting import Curved, Flat, Form, fit
from veilrec.models.spectral.memory import recalled
from veilrec.models.spectral.plan import CLEAR_EIGENVALUE, LEAST_CLARITY, RANK_GROWTH, Plan
from veilrec.models.spectral.prior import ItemPrior

# In units of the first round's threshold.
FLAT_RIDGE, CURVED_RIDGE = 1.3, 1.3
# What attributes explain is not left to each item alone, so the ridge grows with their weight. It grows less
# in the search, which keeps weak directions alive while later rounds can test them.
FLAT_POOLING, CURVED_POOLING = 3.5, 20.0
FIRST_DAMPING = 0.3
# The j-th eigenvalue of real data is near the first over j, so the rank follows the clarity.
RANK_PER_CLARITY = 0.8
# A later job gets this many rounds: the strongest, where each counts this much less than the one after it.
MOST_CARRIED, AGEING = 8, 0.9
# The ridges suit about so many rounds like the strongest, and grow with the root of any more.
USUAL_EVIDENCE = 2


class Search:
    def __init__(self, task: Task, plan: Plan, counts: Counts) -> None:
        self.task, self.plan, self.counts = task, plan, counts
        self.head = counts.order[: plan.head]
        self._unit = plan.active_share * counts.users / float(counts.at_least_a_vote(self.head).sum())
        self.kept: dict[int, Evidence] = {}
        """By the index of the round."""
        self.rollbacks: list[int] = []
        self.fits: list[np.ndarray] = []
        """The flat loadings after each kept round that had another to follow."""
        self.prior = ItemPrior()
        self.clarity = 0.0
        """The top eigenvalue, over the weakest that all the rounds together could detect."""
        self.is_hopeless = False
        """Whether the first round showed no more than a faint popularity."""
        self._precision: np.ndarray | None = None
        self._latest: np.ndarray | None = None
        self._all_energy = self._unit * counts.at_least_a_vote(np.arange(len(counts.values)))
        self._stored = recalled(task, "pairs", [])
        found = (Evidence.carried(own, self.head, self._all_energy) for own in self._stored)
        self._carried = [own for own in found if own]
        if self._carried:
            self._begin()
            self._latest = self._fit(Flat, FLAT_RIDGE, FLAT_POOLING)

    @property
    def evidence(self) -> list[Evidence]:
        """This job's rounds in order, or with earlier jobs' all rounds from the strongest down."""
        own = list(self.kept.values())
        return sorted([*self._carried, *own], key=lambda one: one.threshold) if self._carried else own

    def for_later(self) -> list[dict[str, Any]]:
        rounds = [*self._stored, *(own.kept(self.head, self._all_energy) for own in self.kept.values())]
        worth = [own["gain"] * AGEING ** (len(rounds) - place) for place, own in enumerate(rounds)]
        return [rounds[place] for place in np.sort(np.argsort(worth)[-MOST_CARRIED:])]

    @property
    def rounds(self) -> int:
        return len(self.kept) + len(self.rollbacks)

    @property
    def rounds_left(self) -> int:
        return self.plan.rounds - self.rounds

    def energy(self, size: int) -> np.ndarray:
        """The diagonal of the users' Gram matrix on the most popular items, as the counts predict it."""
        return (self._unit * self.counts.at_least_a_vote(self.counts.order[:size])).astype(np.float32)

    def step(self) -> None:
        task, plan, energy = self.task, self.plan, self.energy(len(self.head))
        size = len(self.head) if self.rounds or self._carried else plan.first_head
        if self._latest is not None:
            stretch = whitening(self._latest, energy)
        else:
            density = plan.history_length / float(energy.sum())
            stretch = centring(energy[:size], density, FIRST_DAMPING if self.rounds_left > 1 else 0.0)
        cap, index = plan.cap if task.defend else None, len(task.sums.rounds)
        released = task.sums(ItemPairs(self.head[:size], stretch.directions, stretch.boosts, cap), plan.share)
        if task.defend and not is_possible(released, plan.cap):
            self.rollbacks.append(index)
            return
        self.kept[index] = Evidence.of(released, stretch, plan.active_share)
        if len(self.kept) == 1:
            self._begin()
        if self.rounds_left:
            self._latest = self._fit(Flat, FLAT_RIDGE, FLAT_POOLING)
            self.fits.append(self._latest)

    def finish(self) -> np.ndarray:
        """The loadings that best explain all the kept rounds. They are curved, unless the data is ample."""
        if self.plan.is_ample:
            return self._fit(Flat, FLAT_RIDGE, FLAT_POOLING)
        return self._fit(Curved, CURVED_RIDGE, CURVED_POOLING)

    def _begin(self) -> None:
        """Choose the rank from the noisy eigenvalues. A direction with no taste to find would hold noise."""
        options, energy, first = self.task.options, self.energy(len(self.head)), self.evidence[0]
        if options.item_prior and not self.plan.is_ample:
            self.prior = ItemPrior.learn(
                self.task.catalogue, self.head[first.rows], energy[first.rows], first
            )
            self._precision = self.prior.precision(self.head, energy)
        loadings = first.first_loadings(energy, min(self.plan.rank, len(first.pairs)))
        detectable = max(
            first.threshold / math.sqrt(self._strength + self.rounds_left), math.sqrt(energy.mean())
        )
        self.clarity = float(np.sum(loadings[:, 0] ** 2)) / detectable
        eigenvalues = np.sum(first.stretch(loadings[first.rows]) ** 2, axis=0) + first.threshold
        clear = int(np.sum(eigenvalues > CLEAR_EIGENVALUE * math.sqrt(first.threshold**2 + energy.max())))
        rank = options.rank or max(int(1 + RANK_PER_CLARITY * self.clarity), RANK_GROWTH * clear)
        self._first_loadings = loadings[:, :rank]
        self.is_hopeless = clear < (2 if self.clarity < LEAST_CLARITY else 1)

    @property
    def _strength(self) -> float:
        """How many rounds like the first all the evidence is worth."""
        return sum((self.evidence[0].threshold / own.threshold) ** 2 for own in self.evidence)

    def _fit(self, form: type[Form], ridge: float, pooling: float) -> np.ndarray:
        latest = self._first_loadings if self._latest is None else self._latest
        # New evidence may have raised the rank.
        latest = np.pad(latest, ((0, 0), (0, max(0, self._first_loadings.shape[1] - latest.shape[1]))))
        # A column that the ridge has emptied has no gradient, so it needs a nudge to come back.
        start = latest + self.task.rng.normal(0, 1e-2, latest.shape).astype(np.float32)
        shrinkage = ridge * (1 + pooling * self.prior.pooled)
        if self._carried:
            shrinkage *= math.sqrt(max(1, self._strength / USUAL_EVIDENCE))
        return fit(form, self.evidence, self.energy(len(start)), start, shrinkage, self._precision)
