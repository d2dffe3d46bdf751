"""Rounds, sizes, budget shares and step sizes, from public values alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from veilrec.errors import SettingsError
from veilrec.models.base import Task
from veilrec.models.options import ModelOptions
from veilrec.models.spectral.plan import LARGEST_RANK, ONE_ROUND_HEAD
from veilrec.privacy.contribution import BLOCKS, MAX_ENTRIES

CHECK_SHARE = 0.005
GROUPS_SHARE, ERASURE_SHARE = 0.01, 0.1
_CHECKS = 2
# Item counts with more noise than this for each user pick the wrong head, so they get more of the budget.
_COUNT_NOISE = 0.007
# Without noise, small rounds learn more for their cost than full ones.
_OPEN_BATCH = 600
# A batch of users' scores takes 100 MB at this head, and a backward pass holds about ten.
_MOST_HEAD = 50_000
# The accountant stalls on far more.
_MOST_SILO_STEPS = 100_000


@dataclass(frozen=True)
class Recipe:
    """How to train from one kind of start."""

    start_share: float
    private_rounds: int
    open_rounds: int
    """The rounds with no privacy."""
    largest_step: float
    score_noise: float
    """About how far the noise of the whole run may move a score."""
    encoder_gain: float
    input_dropout: float


# A spectral start is close to the best that the budget allows, so it is only adjusted.
RECIPES = {
    "spectral": Recipe(0.9, 8, 30, largest_step=6, score_noise=0.04, encoder_gain=0.2, input_dropout=0.2),
    "random": Recipe(0.05, 30, 300, largest_step=40, score_noise=0.4, encoder_gain=0.5, input_dropout=0.4),
}


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    rounds: int
    fraction: float
    """Of the clients, in each round."""
    checks: frozenset[int]
    """The rounds, from 1, after which users vote on the model."""
    start_share: float
    gradient_share: float
    mitigates: bool
    """Whether the loss has a term that gives up accuracy on purpose."""

    @classmethod
    def of(cls, task: Task) -> Self:
        _check_size(task)
        options, sums, recipe = task.options, task.sums, RECIPES[task.options.start]
        mitigates = bool(options.apr or options.popularity_penalty or options.adversary_column)
        rounds = options.rounds
        if rounds is None:
            rounds = recipe.private_rounds if sums.is_private else recipe.open_rounds
            # Only a mitigation has far to take a spectral start. Otherwise half the reports do as well.
            if options.start == "spectral" and not mitigates:
                rounds //= 2
        if sums.protocol.noise_at == "silo" and rounds * options.local_steps > _MOST_SILO_STEPS:
            raise SettingsError(
                f"a silo takes at most {_MOST_SILO_STEPS:,} steps; lower --rounds or --local-steps"
            )
        fraction = 1.0 if sums.is_private or sums.protocol.silos else min(1.0, _OPEN_BATCH / sums.users)
        checks = {math.ceil(rounds * part / _CHECKS) for part in range(1, _CHECKS + 1) if task.defend} - {0}
        for_adversary = GROUPS_SHARE + ERASURE_SHARE if options.adversary_column else 0
        rest = 1 - CHECK_SHARE * len(checks) - for_adversary
        for_counts = min(
            (sums.noise_std(1.0) / sums.users / _COUNT_NOISE) ** 2, RECIPES["spectral"].start_share
        )
        start_share = rest * max(recipe.start_share, for_counts) if rounds else rest
        return cls(recipe, rounds, fraction, frozenset(checks), start_share, rest - start_share, mitigates)

    def start(self, task: Task) -> Task:
        """The spectral trainer's part of `task`. For a random start, it only counts the items."""
        sizes = task.options.model_dump(include={"rank", "head", "item_prior"})
        options = ModelOptions(rounds=0) if task.options.start == "random" else ModelOptions(**sizes)
        return replace(task, sums=task.sums.portion(self.start_share), options=options)

    def step_size(self, noise: float) -> float:
        """For mean gradients with `noise` in each entry."""
        affordable = self.recipe.score_noise / (noise * math.sqrt(self.rounds)) if noise else math.inf
        return min(self.recipe.largest_step, affordable)

    def cooling(self, done: int) -> float:
        """Steps shrink over the last quarter of the rounds, so that the last batches do not set the model."""
        return min(1.0, 4 * (self.rounds - done + 1) / self.rounds)


def random_sizes(task: Task) -> tuple[int, int]:
    """The head and rank of a random start. Both grow with the users for each unit of noise."""
    noise = task.sums.noise_std(1.0)
    reach = task.sums.users / noise if noise else math.inf
    head = min(task.options.head or int(np.clip(reach / 10, 32, ONE_ROUND_HEAD)), len(task.catalogue))
    return head, task.options.rank or min(max(2, head // 24), LARGEST_RANK)


def most_parameters(head: int, hidden: Sequence[int], rank: int) -> tuple[int, int]:
    """Upper bounds for a whole network and for its encoder's last layer, with rows padded to whole blocks."""
    layers = [(inputs + BLOCKS) * (outputs + BLOCKS) for inputs, outputs in pairwise([head, *hidden, rank])]
    # Each layer has a twin in the decoder, and the last one in the variance.
    return 2 * sum(layers) + (layers[-1] if hidden else 0), layers[-1]


def _check_size(task: Task) -> None:
    """Refuse a network whose gradient might not fit in a report, before the head and rank are known."""
    options = task.options
    head = min(options.head or ONE_ROUND_HEAD, len(task.catalogue))
    if head > _MOST_HEAD:
        raise SettingsError(f"the dp-sgd trainer takes a --head of at most {_MOST_HEAD:,} items")
    entries, _ = most_parameters(head, options.hidden, options.rank or LARGEST_RANK)
    if entries > MAX_ENTRIES:
        raise SettingsError(
            f"this network could have {entries:,} parameters, and a report holds {MAX_ENTRIES:,}; "
            "lower --hidden, --head or --rank"
        )
