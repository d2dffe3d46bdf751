"""The blend's weights, by damped Newton steps: the gradient is private, and the curvature is public."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from veilrec.models.base import Task
from veilrec.models.blend.model import Blend, in_order
from veilrec.models.blend.queries import GRADIENT_SCALE, HIT_SCALE, MOST_CANDIDATES, WeightVote, contests
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.users import Users

# The share of the budget is the square of this times the noise for each user, within the limits.
SHARE, SHARE_LIMITS = 25, (0.025, 0.1)
VOTERS, ROUNDS = 5000, 4
# A round needs this many voters, and this many for each unit of its noise. There are at least two, or none.
LEAST_VOTERS, VOTERS_PER_NOISE = 200, 6
# Short lists fit the top better, but under noise too few voters have a hit in them.
EXACT_CANDIDATES = 40
# With less noise than this in a whole budget's sum, a model can remember one user's like, so voters hide it.
REMEMBERING_NOISE, MOST_HIDING = 0.3, 0.25
# However users vote, a weight ends between these multiples of its prior.
LEAST_RATIO, MOST_RATIO = 1 / 20, 6
# A vote is clipped at this many times the usual one.
_CLIP = 1.3
_IMAGINED_USERS, _LEAST_CANDIDATES = 300, 20


@dataclass(frozen=True)
class WeightPlan:
    share: float
    rounds: int
    fraction: float
    hiding: float

    @classmethod
    def of(cls, sums: PrivateSum) -> Self:
        share = float(np.clip((SHARE * sums.noise_std(1.0) / sums.users) ** 2, *SHARE_LIMITS))
        noise = sums.noise_std(share / ROUNDS)
        reached = sums.users * min(1, share * (sums.visits or math.inf))
        if reached < LEAST_VOTERS or sums.users < VOTERS_PER_NOISE * sums.noise_std(share / 2):
            return cls(0.0, 0, 0.0, 0.0)
        rounds = ROUNDS if sums.users > max(VOTERS / 4, 4 * VOTERS_PER_NOISE * noise) else 2
        rounds = min(rounds, max(2, sums.visits or rounds))
        voters = min(1.0, max(VOTERS, 250 * noise) / sums.users)
        if sums.noise_std(1.0) < REMEMBERING_NOISE:
            return cls(share, rounds, 1.0, min(2 * voters, MOST_HIDING))
        return cls(share, rounds, voters, 0.0)


def fit_weights(task: Task, plan: WeightPlan, model: Blend, length: float, since: float | None) -> Blend:
    """From the model's own weights, which are also the mean of their prior. `length` is a history's."""
    prior = model.weights
    pull, users = np.diag(np.maximum(prior, 0.5) ** -2.0), _imagined_users(model, length, task.rng)
    candidates, bound = EXACT_CANDIDATES if plan.hiding else MOST_CANDIDATES, _CLIP * math.sqrt(len(prior))
    candidates = min(candidates, max(_LEAST_CANDIDATES, len(model.bias) // 8))
    for step in np.linspace(1, 0.5, plan.rounds):
        curvature, scatter = _geometry(model, users, candidates, task.rng)
        root = np.linalg.cholesky(scatter)
        query = WeightVote(
            model.state(), np.linalg.inv(root).T / bound, candidates, since, plan.hiding, task.options.amr
        )
        released = task.sums(query, plan.share / plan.rounds, fraction=plan.fraction)
        votes, noise = released.parts[0], released.noise_std
        hits = float(np.clip(max(votes[-1], noise) / HIT_SCALE, 1, max(1, released.users)))
        gradient = root @ votes[:-1] * bound / GRADIENT_SCALE / hits
        evidence = (
            hits**2
            / (hits * released.scale + (bound * noise) ** 2)
            * len(prior)
            / np.trace(np.linalg.solve(curvature, scatter))
        )
        move = np.linalg.solve(
            evidence * curvature + pull, evidence * gradient - pull @ (model.weights - prior)
        )
        weights = np.clip(model.weights + step * move, model.weights / 3, 2 * model.weights + prior / 4)
        weights = np.clip(weights, LEAST_RATIO * prior, MOST_RATIO * prior)
        if since is not None:
            # Recent voters are mostly in mid-visit, so they undervalue what is popular for those who return.
            weights[0] = max(weights[0], prior[0])
        model = replace(model, weights=weights.astype(np.float32))
    return model


def _imagined_users(model: Blend, length: float, rng: np.random.Generator) -> Users:
    """Histories drawn from the model itself. They tell the scale of each weight, and cannot be poisoned."""
    items, length = len(model.popularity), max(2.0, length)
    seeds = rng.choice(items, _IMAGINED_USERS, p=model.popularity / model.popularity.sum(dtype=float))
    lists = model.top(in_order(seeds[:, None], items), min(max(MOST_CANDIDATES, 3 * int(length)), items - 1))[
        0
    ]
    lengths = np.minimum(rng.geometric(1 / length, len(seeds)), (lists.shape[1] + 1) // 2)
    histories = zip(lists, lengths, seeds, strict=True)
    return in_order(
        [np.append(rng.choice(own, size - 1, False), seed) for own, size, seed in histories], items
    )


def _geometry(model: Blend, users: Users, candidates: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The loss's curvature and the scatter of the votes, were the hidden items mostly high on the lists."""
    lists = model.top(users, candidates)[0]
    ranks = ((lists >= 0).sum(1) * rng.random(len(users)) ** 2).astype(int)
    gaps, stakes, losing = contests(model.features(users, lists), lists, model.weights, ranks)
    votes = np.einsum("uc,ucw->uw", stakes * losing, gaps)
    spread = (gaps * np.sqrt(stakes * losing * (1 - losing))[..., None]).reshape(-1, gaps.shape[2])
    squares = [own.T.astype(float) @ own / len(users) for own in (spread, votes)]
    return [own + np.diag(0.03 * own.diagonal() + 1e-6) for own in squares]
