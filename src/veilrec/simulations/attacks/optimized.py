"""Fake profiles found by projected gradient ascent through a surrogate model."""

import numpy as np
from scipy.sparse import csr_array

from veilrec.models.factors import unit_rows
from veilrec.simulations.attacks.base import Attack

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
