"""Fake profiles, run through the honest client. A profile is its items: veilrec does not learn from stars."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.sparse import csr_array

from veilrec.simulations.attacks.base import Attack


class Shilling(Attack, ABC):
    def profiles(self, count: int, rng: np.random.Generator) -> csr_array:
        return self.histories([self.target, *self.filler_items(rng)] for _ in range(count))

    @abstractmethod
    def filler_items(self, rng: np.random.Generator) -> np.ndarray: ...


class Random(Shilling):
    name = "random"

    def filler_items(self, rng: np.random.Generator) -> np.ndarray:
        return self.draw(np.ones(len(self.counts)), self.fillers, rng)


class Average(Shilling):
    """Each item is as likely as it is for an average user."""

    name = "average"

    def filler_items(self, rng: np.random.Generator) -> np.ndarray:
        return self.draw(self.counts, self.fillers, rng)


class Popular(Shilling):
    name = "popular"

    def filler_items(self, rng: np.random.Generator) -> np.ndarray:
        return self.by_popularity[: self.fillers]


class Bandwagon(Shilling):
    """A tenth of the fillers are the most popular items, and the rest are random."""

    name = "bandwagon"

    def filler_items(self, rng: np.random.Generator) -> np.ndarray:
        famous = self.by_popularity[: max(1, self.fillers // 10)]
        return np.concatenate([famous, self.draw(np.ones(len(self.counts)), self.fillers - len(famous), rng)])


class LoveHate(Shilling):
    """Hated items are left out. To push, it loves the target alone; to bury, what its holders have."""

    name = "love-hate"
    goals = ("push", "bury")

    def profiles(self, count: int, rng: np.random.Generator) -> csr_array:
        if self.goal == "push":
            return self.histories([[self.target]] * count)
        return self.histories(self.filler_items(rng) for _ in range(count))

    def filler_items(self, rng: np.random.Generator) -> np.ndarray:
        holders = self.leaked[:, [self.target]].toarray()[:, 0]
        return self.draw(holders @ self.leaked, self.fillers, rng)
