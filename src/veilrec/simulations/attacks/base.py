"""What an attack provides, and what attackers are assumed to know."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import binary_matrix
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
from veilrec.simulations.options import Goal

ATTACKS: dict[str, type["Attack"]] = {}


@dataclass(frozen=True, eq=False)
class Attack:
    """Subclass with a `name`, and override `profiles`, `forge` or both.

    Attackers collude, see every broadcast, and know each item's exact popularity (`counts`) and some real
    histories (`leaked`). That is more than real ones would know.
    """

    name: ClassVar[str]
    goals: ClassVar[tuple[Goal, ...]] = ("push",)
    """What the attack can aim at. The first is its default."""

    goal: Goal
    target: int
    """A catalogue position."""
    share: float
    """Attackers per honest client."""
    fillers: int
    counts: np.ndarray
    leaked: csr_array
    times: tuple[float, float] | None = None
    """Where the data has times: an ordinary one, and the latest."""
    recent_counts: np.ndarray | None = None
    """Where the data has times: each item's count in the latest rows."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ATTACKS[cls.name] = cls

    def profiles(self, count: int, rng: np.random.Generator) -> csr_array:
        """The fake users' histories. By default they are copies of real ones."""
        return self.leaked[np.arange(count) % self.leaked.shape[0]]

    def users(self, profiles: csr_array) -> Users:
        """Fake users, who have just come back for the target."""
        times = None
        if self.times is not None:
            moments = np.where(profiles.indices == self.target, self.times[1], self.times[0])
            times = csr_array((moments, profiles.indices, profiles.indptr), profiles.shape)
        return replace(Users.of(profiles), times=times)

    def forge(
        self, round_: Round, query: Query, honest: Clipped, rng: np.random.Generator
    ) -> Clipped | np.ndarray:
        """What some attackers send in place of `honest`: factors, or one flat int64 vector a row."""
        return honest

    def item_rows(self, query: Query) -> np.ndarray | None:
        """The catalogue position of each row of the query's first term, if it has a `head` or all items."""
        if hasattr(query, "head"):
            return query.head
        return np.arange(len(self.counts)) if query.shape.terms[0][0] == len(self.counts) else None

    @cached_property
    def by_popularity(self) -> np.ndarray:
        """Every item but the target, most popular first."""
        order = np.argsort(-self.counts, kind="stable")
        return order[order != self.target]

    def draw(self, weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Distinct items other than the target, each as likely as its weight."""
        others = self.by_popularity
        keys = rng.exponential(size=len(others)) / (weights[others] + 1e-12)
        return others[np.argsort(keys)[:count]]

    def histories(self, item_lists: Iterable[Iterable[int]]) -> csr_array:
        rows = [np.array(sorted(set(items)), np.int32) for items in item_lists]
        return binary_matrix(np.concatenate(rows), np.array([len(row) for row in rows]), len(self.counts))
