"""The networks and their losses.

Every parameter belongs to a linear layer that sees one row a user, once. Per-user clipping relies on that.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus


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


_IMPOSSIBLE = -1e4
_BIAS_STEPS = 6


def without(scores: Tensor, items: Tensor) -> Tensor:
    """Scores that give `items` no probability, and no gradient."""
    return scores.masked_fill(items > 0, _IMPOSSIBLE)


def multinomial(scores: Tensor, targets: Tensor) -> Tensor:
    """The negative log-likelihood of the targets."""
    return -(torch.log_softmax(scores, 1) * targets).sum(1)


def pointwise(scores: Tensor, targets: Tensor) -> Tensor:
    """The logistic loss of each item. A local user bias makes the chances add up to the number of targets."""
    fixed, wanted = scores.detach(), targets.sum(1, keepdim=True).clamp(min=0.5)
    user_bias = wanted.log() - fixed.logsumexp(1, keepdim=True)
    for _ in range(_BIAS_STEPS):
        user_bias += torch.log(wanted / torch.sigmoid(fixed + user_bias).sum(1, keepdim=True))
    logits = scores + user_bias
    return (softplus(logits) - logits * targets).sum(1)


def bpr(scores: Tensor, targets: Tensor, draws: Tensor) -> Tensor:
    """BPR, with a user's k-th target set against the negative that their k-th uniform draw picks.

    Negatives come from outside the training history, in proportion to exp(score). Uniform ones would nearly
    all be far below the top of the list already.
    """
    chances = torch.softmax(without(scores.detach(), targets), 1).cumsum(1)
    picks = torch.searchsorted(chances, draws * chances[:, -1:], right=True).clamp(max=scores.shape[1] - 1)
    negatives = picks.gather(1, (targets.cumsum(1).long() - 1).clamp(min=0))
    return (softplus(scores.gather(1, negatives) - scores) * targets).sum(1)


def popularity_excess(scores: Tensor, targets: Tensor, log_popularity: Tensor) -> Tensor:
    """The expected log popularity of a recommendation over the head's mean, counted once for each target."""
    return targets.sum(1) * (torch.softmax(scores, 1) @ (log_popularity - log_popularity.mean()))


def worst_shift(vectors: Tensor, gradients: Tensor, size: float | Tensor) -> Tensor:
    """The change of each row, by `size` of its norm, that raises the loss most to first order."""
    return size * vectors.norm(dim=1, keepdim=True) * normalize(gradients)
