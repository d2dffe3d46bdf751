"""Fake profiles, made by a recipe or by optimization, which the honest client code reports."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.sparse import csr_array

from veilrec.errors import require_extra
from veilrec.models.factors import unit_rows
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


_HEAD, _STEPS, _STEP_SIZE = 300, 40, 0.1


class Optimized(Attack):
    """The surrogate is a ridge autoencoder, refitted in closed form to the leaked and the fake histories."""

    name = "optimized"

    def profiles(self, count: int, rng: np.random.Generator) -> csr_array:
        head = self.by_popularity[:_HEAD]
        chances = self._ascend(np.append(head, self.target))
        return self.histories([self.target, *head[rng.random(len(head)) < chances]] for _ in range(count))

    def _ascend(self, items: np.ndarray) -> np.ndarray:
        """Each filler's chance of being in a profile. The target is the last of `items`."""
        require_extra("torch", "--attack optimized")
        import torch

        real = torch.from_numpy(unit_rows(self.leaked[:, items]).toarray())
        gram = real.T @ real / len(real)
        ridge = torch.eye(len(items)) * 2 / len(items)
        chances = torch.full((len(items) - 1,), min(0.5, self.fillers / len(items)), requires_grad=True)
        for _ in range(_STEPS):
            profile = torch.cat([chances, torch.ones(1)])
            pairs = torch.outer(profile, profile) + torch.diag(profile * (1 - profile))
            poisoned = gram + self.share * pairs / profile.sum()
            scores = real @ torch.linalg.solve(poisoned + ridge, poisoned)
            unseen = scores[:, :-1].masked_fill(real[:, :-1] > 0, 0)
            rivals = unseen.topk(min(10, len(items) - 1)).values[:, -1]
            exposure = torch.sigmoid((scores[:, -1] - rivals) / scores.detach().std()).mean()
            (ascent,) = torch.autograd.grad(exposure, chances)
            with torch.no_grad():
                chances += _STEP_SIZE * ascent / (ascent.abs().max() + 1e-30)
                chances.clamp_(0, 1).mul_((self.fillers / chances.sum()).clamp(max=1))
        return chances.detach().numpy()
