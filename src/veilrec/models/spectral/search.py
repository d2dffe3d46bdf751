"""Rounds of item pairs, each aimed by the fit to those before it."""

import math

import numpy as np

from veilrec.models.base import Task
from veilrec.models.spectral.checks import is_possible
from veilrec.models.spectral.counts import Counts, ItemPairs
from veilrec.models.spectral.evidence import Evidence, centring, whitening
from veilrec.models.spectral.fitting import Curved, Flat, Form, fit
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
        size = len(self.head) if self.rounds else plan.first_head
        if self.fits:
            stretch = whitening(self.fits[-1], energy)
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
            self._begin(self.kept[index])
        if self.rounds_left:
            self.fits.append(self._fit(Flat, FLAT_RIDGE, FLAT_POOLING))

    def finish(self) -> np.ndarray:
        """The loadings that best explain all the kept rounds. They are curved, unless the data is ample."""
        if self.plan.is_ample:
            return self._fit(Flat, FLAT_RIDGE, FLAT_POOLING)
        return self._fit(Curved, CURVED_RIDGE, CURVED_POOLING)

    def _begin(self, first: Evidence) -> None:
        """Choose the rank from the noisy eigenvalues. A direction with no taste to find would hold noise."""
        options, energy = self.task.options, self.energy(len(self.head))
        if options.item_prior and not self.plan.is_ample:
            self.prior = ItemPrior.learn(self.task.catalogue, self.head, energy, first)
            self._precision = self.prior.precision(self.head, energy)
        loadings = first.first_loadings(energy, self.plan.rank)
        detectable = max(first.threshold / math.sqrt(1 + self.rounds_left), math.sqrt(energy.mean()))
        self.clarity = float(np.sum(loadings[:, 0] ** 2)) / detectable
        eigenvalues = np.sum(first.stretch(loadings) ** 2, axis=0) + first.threshold
        clear = int(np.sum(eigenvalues > CLEAR_EIGENVALUE * math.sqrt(first.threshold**2 + energy.max())))
        rank = options.rank or max(int(1 + RANK_PER_CLARITY * self.clarity), RANK_GROWTH * clear)
        self._first_loadings = loadings[:, :rank]
        self.is_hopeless = clear < (2 if self.clarity < LEAST_CLARITY else 1)

    def _fit(self, form: type[Form], ridge: float, pooling: float) -> np.ndarray:
        latest = self.fits[-1] if self.fits else self._first_loadings
        # A column that the ridge has emptied has no gradient, so it needs a nudge to come back.
        start = latest + self.task.rng.normal(0, 1e-2, latest.shape).astype(np.float32)
        shrinkage = ridge * (1 + pooling * self.prior.pooled)
        return fit(form, list(self.kept.values()), self.energy(len(start)), start, shrinkage, self._precision)
