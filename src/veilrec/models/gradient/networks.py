"""The networks in torch, for every way of training them.

Every parameter belongs to a linear layer that sees one row a user, once. Per-user clipping relies on that.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn


class FactorNetwork(nn.Module):
    """Matrix factorization in which a user's vector is a linear function of their history."""

    def __init__(self, items: int, rank: int) -> None:
        super().__init__()
        self.mean = nn.Linear(items, rank)
        self.scores = nn.Linear(rank, items)

    def encode(self, histories: Tensor) -> Tensor:
        return self.mean(nn.functional.normalize(histories))


class Encoding(NamedTuple):
    mean: Tensor
    log_variance: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        """`noise` is standard normal."""
        return self.mean + noise * torch.exp(self.log_variance / 2)

    def divergence(self) -> Tensor:
        """Each user's KL divergence from the standard normal."""
        return (self.mean.square() + self.log_variance.exp() - self.log_variance - 1).sum(1) / 2


class MultVaeNetwork(nn.Module):
    """Mult-VAE (Liang et al. 2018): items -> `hidden` -> `latent` -> `hidden` reversed -> items.

    It draws nothing itself: dropout masks and latent noise are arguments, so each user can have their own.
    """

    def __init__(self, items: int, latent: int, hidden: Sequence[int] = ()) -> None:
        super().__init__()
        widths = [items, *hidden]
        self.encoder = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.mean = nn.Linear(widths[-1], latent)
        self.log_variance = nn.Linear(widths[-1], latent)
        self.decoder = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([latent, *reversed(hidden)]))
        self.scores = nn.Linear(hidden[0] if hidden else latent, items)

    def encode(self, histories: Tensor, dropout_mask: Tensor | float = 1.0) -> Encoding:
        """`dropout_mask` is 0 for a dropped item, and 1 / (1 - rate) for a kept one."""
        values = nn.functional.normalize(histories) * dropout_mask
        for layer in self.encoder:
            values = torch.tanh(layer(values))
        return Encoding(self.mean(values), self.log_variance(values))

    def decode(self, latent: Tensor) -> Tensor:
        for layer in self.decoder:
            latent = torch.tanh(layer(latent))
        return self.scores(latent)

    def forward(self, histories: Tensor) -> Tensor:
        """The scores by which items are ranked."""
        return self.decode(self.encode(histories).mean)


class Adversary(nn.Module):
    """Guesses a user's group from their latent vector, whose gradient it reverses (Ganhör et al. 2022)."""

    WIDTH = 64

    def __init__(self, latent: int, groups: int) -> None:
        super().__init__()
        self.features = nn.Linear(latent, self.WIDTH)
        self.guess = nn.Linear(latent + self.WIDTH, groups)

    def forward(self, latent: Tensor, reversal: float) -> Tensor:
        latent = latent.detach() - reversal * (latent - latent.detach())
        return self.guess(torch.cat([latent, torch.relu(self.features(latent))], 1))
