"""Per-user losses over the head's scores. `targets` are the items hidden from the encoder's input."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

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
