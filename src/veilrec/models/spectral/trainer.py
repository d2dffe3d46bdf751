"""Counts choose a head, item pairs give its loadings, and those become a model."""

from dataclasses import replace

import numpy as np

from veilrec.models.base import Task, Trained
from veilrec.models.factors import FactorModel
from veilrec.models.spectral.checks import limit_rows
from veilrec.models.spectral.counts import TIGHTEST_CEILING, Counts
from veilrec.models.spectral.plan import (
    VOTE_SHARE,
    check_options,
    count_share,
    is_forced,
    plan_pairs,
    vote_fraction,
)
from veilrec.models.spectral.search import Search
from veilrec.models.validation import better_earlier

POPULAR_HEAD = 100
# Enough to order the list of a user with no head item, and too little to sway anyone else's.
LEAST_BIAS = 0.02

_TOO_THIN = "The data is too thin to learn tastes at this budget, so everyone gets the most popular items."
_NO_BETTER = "The trained model failed validation, so everyone gets the most popular items."
_ALL_FORGED = "Every round of item pairs held forged reports, so everyone gets the most popular items."


def train(task: Task) -> Trained:
    """Spends all of `task.sums`. The model is a `FactorModel`, whose factors are zero if it is popularity."""
    check_options(task.options, len(task.catalogue))
    counts, budget = count_items(task)
    reserve = VOTE_SHARE if task.defend else 0.0
    plan = plan_pairs(counts, task.sums.noise_std(budget - reserve), budget - reserve, task.options)
    if plan is None:
        return _popular(task, counts, budget, () if task.options.rounds == 0 else (_TOO_THIN,))

    head = counts.order[: plan.heads[-1]]
    weights = counts.at_least_a_vote(head)
    energy = (weights * plan.active_share * counts.users / weights.sum()).astype(np.float32)
    search = Search(task, plan, head, energy)
    while search.rounds_left:
        search.step()
        if search.is_hopeless and not is_forced(task.options):
            return _popular(task, counts, plan.share * search.rounds_left + reserve, (_TOO_THIN,), search)
    if not search.kept:
        return _popular(task, counts, reserve, (_ALL_FORGED,), search)

    if not task.defend:
        return _fitted(task, counts, search, search.loadings)
    return _validated(task, counts, search)


def _validated(task: Task, counts: Counts, search: Search) -> Trained:
    """The last fit, unless users clearly prefer an earlier one or plain popularity."""
    stages = [_popular(task, counts, 0.0, (_NO_BETTER,), search)]
    stages += [_fitted(task, counts, search, loadings) for loadings in search.fits.values()]
    earlier = [stage.model for stage in stages[:-1]]
    fraction = vote_fraction(task.sums.users, task.sums.noise_std(VOTE_SHARE / len(earlier)))
    better = better_earlier(task.sums, earlier, stages[-1].model, VOTE_SHARE, fraction)
    if better is None:
        return stages[-1]
    return replace(stages[better], rollbacks=tuple(sorted([*search.rollbacks, *list(search.fits)[better:]])))


def _fitted(task: Task, counts: Counts, search: Search, loadings: np.ndarray) -> Trained:
    head, energy = search.head, search.energy
    is_suspect = np.zeros(len(head), bool)
    if task.defend:
        loadings, is_suspect = limit_rows(loadings, counts.at_least_a_vote(head), counts.noise)
    # The less clear the tastes and the shorter the histories, the more popularity counts.
    bias = max(LEAST_BIAS, 0.4 / max(min(search.clarity, search.plan.history_length), 2))
    model = FactorModel(
        popularity=counts.expected.astype(np.float32),
        head=head,
        encoder=_encoder(loadings, energy, counts.users),
        factors=loadings,
        bias=bias * energy / np.linalg.norm(energy),
    )
    choices = {"head": len(head), "rank": model.rank, "rounds": search.rounds}
    return Trained(model, choices, (), tuple(head[is_suspect].tolist()), tuple(search.rollbacks))


def count_items(task: Task) -> tuple[Counts, float]:
    """The counts and the budget left. Histories too short for the tightest ceiling are counted again."""
    share = count_share(task.sums.users, len(task.catalogue), task.sums.noise_std(1.0))
    counts = Counts.ask(task, share, TIGHTEST_CEILING)
    if counts.noise and counts.fitting_ceiling > 2 * TIGHTEST_CEILING:
        return counts.recounted(task, share), 1 - 2 * share
    return counts, 1 - share


def _encoder(loadings: np.ndarray, energy: np.ndarray, users: int) -> np.ndarray:
    """Ridge regression of a history on the loadings.

    Popular items vary more and so weigh less. The fewer users for each item, the more ridge.
    """
    weighted = loadings / (energy.mean() * (energy / energy.mean())[:, None] ** 0.4).astype(float)
    ridge = (1 + 2 * len(energy) / users) * np.eye(loadings.shape[1])
    return np.ascontiguousarray(np.linalg.solve(loadings.T @ weighted + ridge, weighted.T).T, np.float32)


def _popular(
    task: Task, counts: Counts, budget: float, notes: tuple[str, ...], search: Search | None = None
) -> Trained:
    """Spend what is left of the budget on better counts, and rank by those."""
    if budget:
        counts = counts.recounted(task, budget)
    head = counts.order[: task.options.head or POPULAR_HEAD]
    popularity = counts.expected.astype(np.float32)
    nothing = np.zeros((len(head), task.options.rank or 1), np.float32)
    bias = popularity[head] / max(np.linalg.norm(popularity[head]), counts.vote)
    model = FactorModel(popularity=popularity, head=head, encoder=nothing, factors=nothing, bias=bias)
    choices = {"head": len(head), "rank": model.rank, "rounds": search.rounds if search else 0}
    return Trained(model, choices, notes, rollbacks=tuple(search.rollbacks) if search else ())
