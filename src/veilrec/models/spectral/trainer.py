"""Counts, then rounds of item pairs, each aimed by the fit to those before it."""

import math

import numpy as np

from veilrec.models.base import Task, Trained
from veilrec.models.factors import FactorModel
from veilrec.models.spectral.counts import TIGHTEST_CEILING, Counts
from veilrec.models.spectral.fitting import Evidence, first_loadings, fit, stretching
from veilrec.models.spectral.plan import Plan, check_options, count_share, fitting_ceiling, plan_pairs
from veilrec.models.spectral.queries import ItemPairs

PEN, PF, FL, B, REG, BIAS, BN, PSI = 1.0, 2.0, 0.5, 0.4, 1.0, 0.02, 0.0, 1.0
POPULAR_HEAD = 100


def train(task: Task) -> Trained:
    check_options(task.options, len(task.catalogue))
    sums = task.sums
    share = count_share(sums.users, sums.noise_std(1.0))
    counts = Counts.ask(task, share, TIGHTEST_CEILING)
    budget = 1 - share
    if sums.is_private and fitting_ceiling(counts) > 2 * TIGHTEST_CEILING:
        counts = counts.merged(Counts.ask(task, share, fitting_ceiling(counts)))
        budget -= share

    plan = plan_pairs(counts, sums.noise_std(budget), budget, task.options)
    if plan is None:
        return _popular(task, counts.merged(Counts.ask(task, budget, fitting_ceiling(counts))))
    head = counts.order[: plan.heads[-1]]
    energy = np.maximum(counts.expected[head], counts.vote).astype(np.float32)
    energy *= PSI * plan.active_share * counts.users / energy.sum()
    loadings = _learn(task, plan, head, energy)
    model = _model(counts, head, loadings, energy)
    return Trained(model, {"head": len(head), "rank": model.rank, "rounds": len(plan.heads)})


def _learn(task: Task, plan: Plan, head: np.ndarray, energy: np.ndarray) -> np.ndarray:
    rounds: list[Evidence] = []
    loadings = np.zeros((len(head), 0), np.float32)
    for size, share in zip(plan.heads, plan.shares, strict=True):
        if rounds:
            directions, boosts, total = stretching(loadings, energy)
        else:
            directions, boosts, total = loadings[:size], np.zeros(0, np.float32), float(energy[:size].sum())
        released = task.sums(
            ItemPairs(head[:size], directions, boosts, plan.cap if task.defend else None), share
        )
        active = plan.active_share * max(1, released.users)
        # Even an exact sum is only a sample of users.
        noise = math.hypot(released.noise_std, FL * math.sqrt(active) / size)
        rounds.append(
            Evidence(
                (released.parts[0] / noise).astype(np.float32), directions, boosts, active / total / noise
            )
        )
        if len(rounds) == 1:
            loadings = first_loadings(rounds[0], energy, plan.rank)
        last = len(rounds) == len(plan.heads) > 1
        ridge = (PF if last else PEN) * math.sqrt(len(rounds[0].pairs)) * rounds[0].gain
        loadings = fit(
            rounds, energy, loadings + task.rng.normal(0, 1e-3, loadings.shape).astype(np.float32), ridge
        )
    return loadings


def _model(counts: Counts, head: np.ndarray, loadings: np.ndarray, energy: np.ndarray) -> FactorModel:
    """Factor analysis: a user's vector is its posterior mean, given the loadings and each item's own noise."""
    weighted = loadings / (energy.mean() * (energy / energy.mean())[:, None] ** B)
    encoder = np.linalg.solve(loadings.T @ weighted + REG * np.eye(loadings.shape[1]), weighted.T).T
    return FactorModel(
        popularity=counts.expected.astype(np.float32),
        head=head,
        encoder=np.ascontiguousarray(encoder, np.float32),
        factors=loadings,
        bias=BIAS * energy / np.linalg.norm(energy),
    )


def _popular(task: Task, counts: Counts) -> Trained:
    head = counts.order[: task.options.head or POPULAR_HEAD]
    energy = np.maximum(counts.expected[head], counts.vote / 100).astype(np.float32)
    model = _model(counts, head, np.zeros((len(head), 1), np.float32), energy)
    note = "The data is too thin to learn tastes at this budget, so everyone gets the most popular items."
    return Trained(
        model, {"head": len(head), "rank": 1, "rounds": 0}, () if task.options.rounds == 0 else (note,)
    )
