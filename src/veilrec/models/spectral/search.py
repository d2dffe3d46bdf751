"""Rounds of item pairs, each aimed by the fit to those before it."""

import math
from dataclasses import dataclass, field

import numpy as np

from veilrec.models.base import Task
from veilrec.models.spectral.checks import is_possible
from veilrec.models.spectral.fitting import Evidence, first_loadings, fit
from veilrec.models.spectral.plan import Plan
from veilrec.models.spectral.queries import ItemPairs
from veilrec.models.spectral.stretch import centring, whitening

# In units of the first round's threshold. Weak directions are kept alive while later rounds can test them.
SEARCH_RIDGE, FINAL_RIDGE = 1.2, 1.8
FIRST_DAMPING = 0.3
LEAST_CLARITY = 5.0


@dataclass
class Search:
    """`energy` is the diagonal of the users' Gram matrix on `head`, as the counts predict it."""

    task: Task
    plan: Plan
    head: np.ndarray
    energy: np.ndarray
    rounds: int = 0
    kept: list[Evidence] = field(default_factory=list)
    rollbacks: list[int] = field(default_factory=list)
    loadings: np.ndarray = field(init=False)
    fits: dict[int, np.ndarray] = field(default_factory=dict)
    """The loadings after each round that was kept, by the round's index."""
    clarity: float = 0.0
    """The top eigenvalue, over the weakest that all the rounds together could detect."""
    is_hopeless: bool = False
    """Whether the first round showed no more than a faint popularity."""

    @property
    def rounds_left(self) -> int:
        return len(self.plan.heads) - self.rounds

    def step(self) -> None:
        task, plan, size = self.task, self.plan, self.plan.heads[self.rounds]
        self.rounds += 1
        if self.kept:
            stretch = whitening(self.loadings, self.energy)
        else:
            density = plan.history_length / float(self.energy.sum())
            stretch = centring(self.energy[:size], density, FIRST_DAMPING if self.rounds_left else 0.0)
        cap = plan.cap if task.defend else None
        released = task.sums(ItemPairs(self.head[:size], stretch.directions, stretch.boosts, cap), plan.share)
        if task.defend and not is_possible(released, plan.cap):
            self.rollbacks.append(len(task.sums.rounds) - 1)
            return
        self.kept.append(Evidence.of(released, stretch, plan.active_share))
        if len(self.kept) == 1:
            self._begin(self.kept[0])
        # A column that the ridge has emptied has no gradient, so it needs a nudge to come back.
        start = self.loadings + task.rng.normal(0, 1e-3, self.loadings.shape).astype(np.float32)
        is_final = len(self.kept) > 1 and not self.rounds_left
        self.loadings = fit(self.kept, self.energy, start, FINAL_RIDGE if is_final else SEARCH_RIDGE)
        self.fits[len(task.sums.rounds) - 1] = self.loadings

    def _begin(self, first: Evidence) -> None:
        """Choose the rank from the noisy eigenvalues. A direction with no taste to find would hold noise."""
        loadings = first_loadings(first, self.energy, self.plan.rank)
        detectable = max(first.threshold / math.sqrt(1 + self.rounds_left), math.sqrt(self.energy.mean()))
        self.clarity = float(np.sum(loadings[:, 0] ** 2)) / detectable
        eigenvalues = np.sum(first.stretch(loadings) ** 2, axis=0) + first.threshold
        clear = int(np.sum(eigenvalues > 2.1 * math.sqrt(first.threshold**2 + self.energy.max())))
        # The j-th eigenvalue of real data is near the first over j.
        self.loadings = loadings[:, : self.task.options.rank or max(int(1 + 0.8 * self.clarity), 3 * clear)]
        self.is_hopeless = clear < (2 if self.clarity < LEAST_CLARITY else 1)
