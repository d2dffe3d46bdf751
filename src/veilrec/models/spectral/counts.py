"""What the spectral trainer asks of a user, and what private item counts tell of the population."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from veilrec.models.base import Task
from veilrec.models.factors import unit_rows
from veilrec.privacy.contribution import BLOCKS, Contribution, Shape, Term
from veilrec.privacy.fields import (
    Cap,
    Head,
    reals,
    size,
)
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users

# The least cap that still lets a long history use its whole norm.
TIGHTEST_CEILING = BLOCKS**-0.5
# A count this many deviations above zero gains nothing from a prior.
_CLEAR = 12.0
# About the variance of what a user adds to an item of the head. It weighs jobs that have no noise.
_SAMPLING = 1e-3


@dataclass(frozen=True, eq=False)
class ItemCounts(Query):
    """The history at a norm of 1, but with no item above `ceiling`.

    With `capped`, the ceiling is also the cap on a block, so that it binds dishonest clients too.
    """

    name = "item counts"
    wire_name = "spectral.counts"

    items: Annotated[int, size("items")]
    ceiling: Cap
    capped: bool

    @property
    def shape(self) -> Shape:
        return Shape.vector(self.items, self.ceiling if self.capped else None)

    def contribute(self, users: Users) -> Contribution:
        rows = unit_rows(users.histories)
        np.minimum(rows.data, self.ceiling, out=rows.data)
        return [Term(rows)]

    def expected(self, chances: np.ndarray, length: float) -> np.ndarray:
        return self.shape.flatten([chances * min(self.ceiling, length**-0.5)])


@dataclass(frozen=True, eq=False)
class ItemPairs(Query):
    """The square of the history on `head`, stretched along known directions and then brought to a norm of 1.

    Column `j` of the orthonormal `directions` is stretched by a factor of `1 + boosts[j]`. Most of a history
    is peculiar to its user; stretching moves the norm to the part that users share.
    """

    name = "item pairs"
    wire_name = "spectral.pairs"

    head: Head
    directions: Annotated[np.ndarray, reals("head", "rank")]
    boosts: Annotated[np.ndarray, reals("rank")]
    cap: Cap | None

    @property
    def shape(self) -> Shape:
        return Shape.square_of(len(self.head), self.cap)

    def contribute(self, users: Users) -> Contribution:
        rows = unit_rows(users.histories[:, self.head])
        if not self.boosts.any():
            return [Term(rows)]
        stretched = (rows @ self.directions * self.boosts) @ self.directions.T + rows
        norms = np.linalg.norm(stretched, axis=1, keepdims=True)
        return [Term(stretched / np.where(norms > 0, norms, 1))]


@dataclass(frozen=True, eq=False)
class Counts:
    """Noisy counts, in which a user adds at most `ceiling` to each of their items."""

    values: np.ndarray
    noise: float
    users: int
    ceiling: float

    @classmethod
    def ask(cls, task: Task, share: float, ceiling: float) -> "Counts":
        released = task.sums(ItemCounts(len(task.catalogue), ceiling, task.defend), share)
        return cls(released.parts[0], released.noise_std, max(1, released.users), ceiling)

    @cached_property
    def order(self) -> np.ndarray:
        return np.argsort(-self.values, kind="stable")

    @cached_property
    def history_length(self) -> float:
        """The length of a typical history. It errs on the long side, which keeps caps tight."""
        total = self.values.sum() + self.noise * math.sqrt(len(self.values))
        each = max(0.0, float(total)) / self.users
        return max(1.0, each**2, each / self.ceiling)

    @property
    def vote(self) -> float:
        """What a typical user adds to each of their items."""
        return min(self.ceiling, self.history_length**-0.5)

    @property
    def fitting_ceiling(self) -> float:
        """The lowest ceiling that leaves a typical history whole."""
        return max(TIGHTEST_CEILING, self.history_length**-0.5)

    def at_least_a_vote(self, items: np.ndarray) -> np.ndarray:
        return np.maximum(self.expected[items], self.vote)

    @cached_property
    def expected(self) -> np.ndarray:
        """Each count's posterior mean, under the prior that best explains all of them.

        In a long tail most large values are lucky noise, so the values themselves would flatter the head.
        """
        if self.noise == 0:
            return np.maximum(self.values, 0)
        scaled = self.values / self.noise
        observed, atoms = np.linspace(-6, _CLEAR + 4, 221), np.geomspace(0.01, _CLEAR + 4, 80)
        tally = np.bincount(np.searchsorted(observed[:-1] + 0.05, scaled), minlength=len(observed))
        likelihood = np.exp(-0.5 * (observed[:, None] - atoms) ** 2)
        prior = np.full(len(atoms), 1 / len(atoms))
        for _ in range(100):
            prior = prior * (tally / (likelihood @ prior) @ likelihood) / len(scaled) + 1e-12
        means = likelihood @ (prior * atoms) / (likelihood @ prior)
        correction = np.interp(scaled, observed, (means - observed) * np.clip((_CLEAR - observed) / 4, 0, 1))
        return np.maximum(scaled + correction, atoms[0]) * self.noise

    def joined(self, earlier: "Counts") -> "Counts":
        """With the counts of other users, whose catalogue may have lacked the last items.

        Each job's mean for a user is weighed by its precision, so a job that few answered moves little.
        """
        jobs, users = (self, earlier), self.users + earlier.users
        best = min(jobs, key=lambda own: (own.noise / own.users, -own.users))
        values, weights, noises = np.zeros((2, len(self.values))), np.zeros(2), np.zeros(2)
        for at, own in enumerate(jobs):
            # As the mean would be under the ceiling of the better job.
            scale = best.vote / min(own.ceiling, best.history_length**-0.5) / own.users
            values[at, : len(own.values)], noises[at] = scale * own.values, scale * own.noise
            weights[at] = 1 / (noises[at] ** 2 + _SAMPLING / own.users)
        weights *= users / weights.sum()
        return Counts(weights @ values, float(np.linalg.norm(weights * noises)), users, best.ceiling)

    def recounted(self, task: Task, share: float) -> "Counts":
        """Ask again under a fitting ceiling, and weigh both answers by their precision."""
        later = Counts.ask(task, share, self.fitting_ceiling)
        if later.noise == 0:
            return later
        # Rounds can differ in turnout.
        turnout = later.users / self.users
        later = Counts(later.values / turnout, later.noise / turnout, self.users, later.ceiling)
        scale = min(self.ceiling, later.vote) / later.vote
        mine, theirs = (scale / self.noise) ** 2, later.noise**-2
        values = (self.values * mine / scale + later.values * theirs) / (mine + theirs)
        return Counts(values, (mine + theirs) ** -0.5, later.users, later.ceiling)
