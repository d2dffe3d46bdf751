"""Counts choose a head, item pairs give its loadings, and those become a model."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from veilrec.models.base import Task, Trained
from veilrec.models.factors import FactorModel
from veilrec.models.options import ModelOptions
from veilrec.models.spectral.checks import limit_rows
from veilrec.models.spectral.counts import TIGHTEST_CEILING, Counts, ItemCounts, ItemPairs
from veilrec.models.spectral.fitting import Curved
from veilrec.models.spectral.memory import for_later, most_rounds, pooled, vote_share
from veilrec.models.spectral.plan import (
    LEAST_CLARITY,
    ROUNDS,
    Plan,
    check_options,
    count_share,
    extended_head,
    is_forced,
    plan_pairs,
    published_rank,
    vote_fraction,
)
from veilrec.models.spectral.search import Search
from veilrec.models.trainer import Limits, Outline, Sizes, Trainer, factor_bytes, most_sizes
from veilrec.models.validation import Vote, better_earlier, vote_outline
from veilrec.privacy.contribution import Shape

# The head of a model that holds popularity alone.
POPULAR_HEAD = 100
# Popularity's weight is this over the clarity of tastes. The least is enough to order the list of a user with
# no head item, and too little to sway anyone else's.
UNCLEAR_BIAS, LEAST_BIAS = 0.4, 0.02
# In the encoder, an item's variance goes with this power of its popularity.
VARIANCE_POWER = 0.4

_TOO_THIN = "The data is too thin to learn tastes at this budget, so everyone gets the most popular items."
NO_BETTER = "The trained model failed validation, so everyone gets the most popular items."
_ALL_FORGED = "Every round of item pairs held forged reports, so everyone gets the most popular items."


def train(task: Task) -> Trained:
    """Spends all of `task.sums`. The model is a `FactorModel`, whose factors are zero if it is popularity."""
    task, counts, budget, plan = _begin(task)
    if plan is None:
        return _popular(task, counts, budget, () if task.options.rounds == 0 else (_TOO_THIN,))
    return from_counts(task, counts, plan)


def from_counts(task: Task, counts: Counts, plan: Plan) -> Trained:
    """Spends the plan's budget, and with `task.defend` that of a vote."""
    search, reserve = Search(task, plan, counts), vote_share(task)
    while search.rounds_left:
        search.step()
        if search.is_hopeless and not is_forced(task.options):
            return _popular(task, counts, plan.share * search.rounds_left + reserve, (_TOO_THIN,), search)
    if not search.evidence:
        return _popular(task, counts, reserve, (_ALL_FORGED,), search)
    last = _fitted(task, search, search.finish(), is_curved=not plan.is_ample)
    return _validated(task, search, last) if reserve else last


def schedule(task: Task) -> Sizes | None:
    task, counts, budget, plan = _begin(task)
    if plan is None:
        counts.recounted(task, budget)
        return None
    return schedule_pairs(task, counts, plan)


def schedule_pairs(task: Task, counts: Counts, plan: Plan) -> Sizes | None:
    reserve = vote_share(task)
    for done, head in enumerate([plan.first_head, *[plan.head] * (plan.rounds - 1)]):
        directions = 4 * head * (2 + (plan.rank if done else 1))
        task.sums(Outline(ItemPairs.name, Shape.square_of(head, plan.cap), directions), plan.share)
        # With so faint a popularity, training goes on only if it sees a taste, which no plan can promise.
        if plan.clarity < LEAST_CLARITY and not is_forced(task.options):
            _popular(task, counts, plan.share * (plan.rounds - 1) + reserve, ())
            return None
    searched, items = (plan.head, plan.rank), len(task.catalogue)
    sizes = searched if plan.is_ample else (plan.head, published_rank(*searched, task.options))
    if reserve:
        models = sum(factor_bytes(own, items) for own in [(0, 0), *[searched] * (plan.rounds - 1), sizes])
        task.sums(vote_outline(plan.rounds, models), reserve, fraction=vote_fraction(task.sums, plan.rounds))
    return sizes


def limits(options: ModelOptions, items: int) -> Limits:
    head, rank = most_sizes(options, items)
    return Limits(head, rank, math.comb(head, 2), head * (2 * rank + 1), fits=options.rounds or ROUNDS)


TRAINER = Trainer(
    train,
    queries=lambda *_: [query.wire_name for query in (ItemCounts, ItemPairs, Vote)],
    limits=limits,
    schedule=schedule,
)


def _begin(task: Task) -> tuple[Task, Counts, float, Plan | None]:
    """With earlier evidence: the task, the counts, the budget left, and a plan for all but the vote."""
    check_options(task.options, len(task.catalogue))
    counts, budget = count_items(task)
    task, counts = pooled(task, counts)
    part = budget - vote_share(task)
    plan = plan_pairs(counts, task.sums.noise_std(part), part, task.options, most_rounds(task))
    return task, counts, budget, plan


def count_items(task: Task) -> tuple[Counts, float]:
    """The counts and the budget left. Histories too short for the tightest ceiling are counted again."""
    share = count_share(task.sums, len(task.catalogue))
    counts = Counts.ask(task, share, TIGHTEST_CEILING)
    if counts.noise and counts.fitting_ceiling > 2 * TIGHTEST_CEILING:
        return counts.recounted(task, share), 1 - 2 * share
    return counts, 1 - share


def _validated(task: Task, search: Search, last: Trained) -> Trained:
    """The last fit, unless users clearly prefer an earlier one or plain popularity."""
    stages = [_popular(task, search.counts, 0.0, (NO_BETTER,), search)]
    stages += [_fitted(task, search, loadings) for loadings in search.fits[: len(search.kept) - 1]]
    fraction = vote_fraction(task.sums, len(stages))
    better = better_earlier(
        task.sums, [stage.model for stage in stages], last.model, vote_share(task), fraction
    )
    if better is None:
        return last
    rollbacks = tuple(sorted([*search.rollbacks, *list(search.kept)[better:]]))
    evidence = for_later(task, search.counts, pairs=search.for_later()[:better])
    return replace(stages[better], rollbacks=rollbacks, evidence=evidence)


def _fitted(task: Task, search: Search, loadings: np.ndarray, *, is_curved: bool = False) -> Trained:
    counts, prior, covered = search.counts, search.prior, len(loadings)
    limit = partial(limit_rows, counts=counts.at_least_a_vote(search.head), noise=counts.noise)
    loadings, is_suspect = limit(loadings) if task.defend else (loadings, np.zeros(covered, bool))
    if is_curved:
        if prior.views:
            items = counts.order[: extended_head(covered, task.options)]
            loadings = prior.extend(loadings, items, counts.at_least_a_vote(items))
        loadings = Curved(loadings).factors(published_rank(len(loadings), loadings.shape[1], task.options))
    if task.defend:
        # The first column is popularity and reaches every user, so it has a limit of its own.
        loadings[:covered, :1] = limit(loadings[:covered, :1])[0]
    # Short histories blur tastes as noise does.
    clarity = min(search.clarity, search.plan.history_length)
    model = taste_model(counts, loadings, search.energy(len(loadings)), clarity)
    choices = {"head": len(model.head), "rank": model.rank, "rounds": search.rounds}
    attributes = {"item_attributes": prior.weights()} if prior.views else {}
    suspects = tuple(search.head[is_suspect].tolist())
    evidence = for_later(task, counts, pairs=search.for_later())
    return Trained(model, choices | attributes, (), suspects, tuple(search.rollbacks), evidence)


def _popular(
    task: Task, counts: Counts, budget: float, notes: tuple[str, ...], search: Search | None = None
) -> Trained:
    """Spend what is left of the budget on better counts, and rank by those."""
    if budget:
        counts = counts.recounted(task, budget)
    model = popularity_model(counts, task.options.head or POPULAR_HEAD, task.options.rank or 1)
    choices = {"head": len(model.head), "rank": model.rank, "rounds": search.rounds if search else 0}
    evidence = for_later(task, counts, **{"pairs": search.for_later()} if search else {})
    return Trained(model, choices, notes, (), tuple(search.rollbacks) if search else (), evidence)


def taste_model(counts: Counts, factors: np.ndarray, energy: np.ndarray, clarity: float) -> FactorModel:
    """`factors` and `energy` are those of the most popular items."""
    # The less clear the tastes, the more popularity counts.
    bias = max(LEAST_BIAS, UNCLEAR_BIAS / max(clarity, 2))
    return FactorModel(
        popularity=counts.expected.astype(np.float32),
        head=counts.order[: len(factors)],
        encoder=_encoder(factors, energy, counts.users),
        factors=factors,
        bias=bias * energy / np.linalg.norm(energy),
    )


def popularity_model(counts: Counts, size: int, rank: int) -> FactorModel:
    """With factors of zero, so that a gradient trainer can start from it too."""
    head, popularity = counts.order[:size], counts.expected.astype(np.float32)
    nothing = np.zeros((len(head), rank), np.float32)
    bias = popularity[head] / max(np.linalg.norm(popularity[head]), counts.vote)
    return FactorModel(popularity=popularity, head=head, encoder=nothing, factors=nothing, bias=bias)


def _encoder(factors: np.ndarray, energy: np.ndarray, users: int) -> np.ndarray:
    """Ridge regression of a history on the factors.

    Popular items vary more and so weigh less. The fewer users for each item, the more ridge.
    """
    weighted = factors / (energy.mean() * (energy / energy.mean())[:, None] ** VARIANCE_POWER).astype(float)
    ridge = (1 + 2 * len(energy) / users) * np.eye(factors.shape[1])
    return np.ascontiguousarray(np.linalg.solve(factors.T @ weighted + ridge, weighted.T).T, np.float32)
