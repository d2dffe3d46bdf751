"""The rounds that each trainer would ask for, from its own plan, with no fitting."""

from dataclasses import replace
from typing import Any

import numpy as np

from veilrec.models.base import Task
from veilrec.models.gradient.plan import CHECK_SHARE, Plan, random_sizes
from veilrec.models.options import ModelOptions
from veilrec.models.spectral.plan import check_options, plan_pairs
from veilrec.models.spectral.queries import ItemPairs
from veilrec.models.spectral.trainer import _count
from veilrec.models.validation import Vote
from veilrec.privacy.contribution import Shape
from veilrec.privacy.release import Release
from veilrec.simulations.planning.rehearsal import Rehearsal

_FLOAT_BYTES = 4


def spectral(task: Task, sums: Rehearsal) -> dict[str, Any]:
    """The head and the rank, or nothing if the trainer would fall back to popularity."""
    check_options(task.options, len(task.catalogue))
    counts, budget = _count(task)
    plan = plan_pairs(counts, sums.noise_std(budget), budget, task.options)
    if plan is None:
        counts.recounted(task, budget)
        return {}
    for done, head in enumerate(plan.heads):
        known = np.zeros((head, plan.rank if done else 1), np.float32)
        sums(ItemPairs(np.arange(head), known, known[0], plan.cap), plan.share)
    return {"head": plan.heads[-1], "rank": plan.rank}


def gradient(task: Task, sums: Rehearsal) -> dict[str, Any]:
    """Sizes count the two item matrices and the item bias, since building the network would need torch."""
    options, plan = task.options, Plan.of(task)
    asked = (
        ModelOptions(rounds=0)
        if options.start == "random"
        else ModelOptions(rank=options.rank, head=options.head)
    )
    start = sums.portion(plan.start_share)
    sizes = spectral(replace(task, sums=start, options=asked), start)
    head, rank = (sizes["head"], sizes["rank"]) if sizes else random_sizes(task)
    shape = Shape(terms=((head, rank), (head, rank), (head, 1)), cap=1)
    weights = bytes(_FLOAT_BYTES * head * (2 * rank + 4))
    if plan.rounds and sums.protocol.noise_at == "silo":
        rate, steps = options.sampling_rate, options.local_steps
        noise = sums.silo_noise_multiplier(plan.gradient_share, rate, steps * plan.rounds)
        release = Release(name="dp-sgd in silos", noise_multiplier=noise, sampling_rate=rate, steps=steps)
        sums.note(release, Shape.vector(head * (2 * rank + 1)), weights, times=plan.rounds)
    elif plan.rounds:
        release = sums.release_of("gradient", plan.gradient_share / plan.rounds)
        sums.note(release, shape, weights, plan.fraction, plan.rounds)
    if plan.checks:
        models = 2 * (weights + bytes(_FLOAT_BYTES * len(task.catalogue)))
        vote = sums.release_of(Vote.name, CHECK_SHARE)
        sums.note(vote, Shape.vector(1), models, plan.fraction, len(plan.checks))
    return {"head": head, "rank": rank}


REHEARSALS = {"spectral": spectral, "dp-sgd": gradient}
