"""The dp-sgd trainer's declaration, rounds, sizes, shares and step sizes. None of it needs torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from veilrec.errors import SettingsError
from veilrec.models.base import Task, Trained
from veilrec.models.options import ModelOptions
from veilrec.models.spectral import trainer as spectral
from veilrec.models.spectral.counts import ItemCounts, ItemPairs
from veilrec.models.spectral.plan import LARGEST_RANK, ONE_ROUND_HEAD, ROUNDS
from veilrec.models.trainer import Limits, Outline, SiloOutline, Sizes, Trainer, factor_bytes, most_sizes
from veilrec.models.validation import Vote, vote_outline
from veilrec.privacy.contribution import BLOCKS, MAX_ENTRIES, Shape
from veilrec.privacy.query import GroupSizes

# What the ledger calls a gradient round.
GRADIENT, IN_SILOS = "gradient", "dp-sgd in silos"
# Users vote on the model this many times, each for this share of the budget.
_CHECKS, CHECK_SHARE = 2, 0.005
# With an adversary: the shares for counting its groups, and for the closed-form step at the end.
GROUPS_SHARE, ERASURE_SHARE = 0.01, 0.1
# A random start has an item for so many users a unit of noise, a least head, and a factor for so many items.
_REACH_PER_ITEM, _LEAST_HEAD, _ITEMS_PER_FACTOR = 10, 32, 24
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
        _check(task)
        options, sums, recipe = task.options, task.sums, RECIPES[task.options.start]
        mitigates = bool(options.apr or options.popularity_penalty or options.adversary_column)
        rounds = _most_rounds(options, sums.is_private)
        # Only a mitigation has far to take a spectral start. Otherwise half the reports do as well.
        if options.rounds is None and options.start == "spectral" and not mitigates:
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
        if (for_steps := (rounds + len(checks)) * sums.least_share) > RECIPES["spectral"].start_share * rest:
            raise SettingsError(
                f"the devices are too few for {rounds} rounds; lower --rounds or raise --visits"
            )
        start_share = min(start_share, rest - for_steps)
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
    head = min(
        task.options.head or int(np.clip(reach / _REACH_PER_ITEM, _LEAST_HEAD, ONE_ROUND_HEAD)),
        len(task.catalogue),
    )
    return head, task.options.rank or min(max(2, head // _ITEMS_PER_FACTOR), LARGEST_RANK)


def most_parameters(head: int, hidden: Sequence[int], rank: int) -> tuple[int, int]:
    """Upper bounds for a whole network and for its encoder's last layer, with rows padded to whole blocks."""
    layers = [(inputs + BLOCKS) * (outputs + BLOCKS) for inputs, outputs in pairwise([head, *hidden, rank])]
    # Each layer has a twin in the decoder, and the last one in the variance.
    return 2 * sum(layers) + (layers[-1] if hidden else 0), layers[-1]


def _check(task: Task) -> None:
    """Refuse what cannot work before any budget is spent, such as a gradient that might not fit a report."""
    options, (head, rank) = task.options, most_sizes(task.options, len(task.catalogue))
    if task.sums.protocol.noise_at != "silo" and (
        unused := options.changed(["local_steps", "sampling_rate"])
    ):
        raise SettingsError(f"{unused[0]} needs --noise-at silo: otherwise a round is a single step")
    if options.hidden and options.rank and options.rank > min(options.hidden):
        raise SettingsError("--rank cannot be above the width of a --hidden layer")
    if head > _MOST_HEAD:
        raise SettingsError(f"the dp-sgd trainer takes a --head of at most {_MOST_HEAD:,} items")
    entries, _ = most_parameters(head, options.hidden, rank)
    if entries > MAX_ENTRIES:
        raise SettingsError(
            f"this network could have {entries:,} parameters, and a report holds {MAX_ENTRIES:,}; "
            "lower --hidden, --head or --rank"
        )


def _most_rounds(options: ModelOptions, is_private: bool) -> int:
    recipe = RECIPES[options.start]
    usual = recipe.private_rounds if is_private else recipe.open_rounds
    return usual if options.rounds is None else options.rounds


def _queries(options: ModelOptions, in_silos: bool) -> list[str]:
    return [
        ItemCounts.wire_name,
        Vote.wire_name,
        "gradient.silo_steps" if in_silos else "gradient.step",
        *([ItemPairs.wire_name] if options.start == "spectral" else []),
        *(
            [GroupSizes.wire_name, "erasure.moments", "erasure.covariances"]
            if options.adversary_column
            else []
        ),
    ]


def _limits(options: ModelOptions, items: int) -> Limits:
    (head, rank), groups = most_sizes(options, items), len(options.adversary_groups)
    weights, last_layer = most_parameters(head, options.hidden, rank)
    pairs = spectral.limits(options, items).entries if options.start == "spectral" else 0
    return Limits(
        head, rank, max(pairs, weights, groups * (rank + 1) ** 2), weights + groups * last_layer, ROUNDS
    )


def _schedule(task: Task) -> Sizes:
    """Sizes count the two item matrices and the item bias, since building the network would need torch."""
    options, sums, plan = task.options, task.sums, Plan.of(task)
    head, rank = sizes = spectral.schedule(plan.start(task)) or random_sizes(task)
    rate, steps, weights = options.sampling_rate, options.local_steps, factor_bytes(sizes)
    for done in range(1, plan.rounds + 1):
        if sums.protocol.noise_at == "silo":
            local = SiloOutline(rate, steps, IN_SILOS, Shape.vector(head * (2 * rank + 1)), weights)
            sums.train_in_silos(
                local, sums.silo_noise_multiplier(plan.gradient_share, rate, steps * plan.rounds)
            )
        else:
            step = Outline(GRADIENT, Shape(terms=(sizes, sizes, (head, 1)), cap=1), weights)
            sums(step, plan.gradient_share / plan.rounds, fraction=plan.fraction)
        if done in plan.checks:
            sums(
                vote_outline(1, 2 * factor_bytes(sizes, len(task.catalogue))),
                CHECK_SHARE,
                fraction=plan.fraction,
            )
    return sizes


def _train(task: Task) -> Trained:
    from veilrec.models.gradient.trainer import train

    return train(task)


TRAINER = Trainer(_train, _queries, _limits, _most_rounds, _schedule, extra="torch")
