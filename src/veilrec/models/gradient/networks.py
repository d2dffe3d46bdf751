"""Mult-VAE (Liang et al. 2018) in torch: one network and one loss for every way of training it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Encoding(NamedTuple):
    mean: Tensor
    log_variance: Tensor


class MultVaeNetwork(nn.Module):
    """items -> `hidden` -> `latent` -> `hidden` reversed -> items, with tanh after each hidden layer.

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

    def losses(self, encoding: Encoding, targets: Tensor, noise: Tensor, beta: float) -> Tensor:
        """Each user's multinomial loss plus `beta` times their KL term. `noise` is standard normal."""
        mean, log_variance = encoding
        logits = self.decode(mean + noise * torch.exp(log_variance / 2))
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return beta * divergence - (torch.log_softmax(logits, 1) * targets).sum(1)
