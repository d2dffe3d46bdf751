"""The rounds that each trainer would ask for, from its own plan, with no fitting."""

import numpy as np

from veilrec.models.base import Task
from veilrec.models.gradient.plan import CHECK_SHARE, Plan, random_sizes
from veilrec.models.spectral.plan import VOTE_SHARE, check_options, plan_pairs, published_rank, vote_fraction
from veilrec.models.spectral.queries import ItemPairs
from veilrec.models.spectral.trainer import count_items
from veilrec.models.validation import Vote
from veilrec.privacy.contribution import Shape
from veilrec.privacy.release import Release
from veilrec.simulations.planning.rehearsal import Rehearsal

Sizes = tuple[int, int]
"""The head and the rank."""


def spectral(task: Task, sums: Rehearsal) -> Sizes | None:
    """None if the trainer would fall back to popularity."""
    check_options(task.options, len(task.catalogue))
    counts, budget = count_items(task)
    plan = plan_pairs(counts, sums.noise_std(budget - VOTE_SHARE), budget - VOTE_SHARE, task.options)
    if plan is None:
        counts.recounted(task, budget)
        return None
    for done, head in enumerate([plan.first_head, *[plan.head] * (plan.rounds - 1)]):
        known = np.zeros((head, plan.rank if done else 1), np.float32)
        sums(ItemPairs(np.arange(head), known, known[0], plan.cap), plan.share)
    fits, searched = plan.rounds, (plan.head, plan.rank)
    sizes = searched if plan.is_ample else (plan.head, published_rank(*searched, task.options))
    fraction = vote_fraction(sums.users, sums.noise_std(VOTE_SHARE / fits))
    models = _model(task, (0, 0)) + (fits - 1) * _model(task, searched) + _model(task, sizes)
    sums.note(sums.release_of(Vote.name, VOTE_SHARE), Vote([{}] * fits, {}).shape, models, fraction)
    return sizes


def gradient(task: Task, sums: Rehearsal) -> Sizes:
    """Sizes count the two item matrices and the item bias, since building the network would need torch."""
    options, plan = task.options, Plan.of(task)
    head, rank = sizes = spectral(plan.start(task), sums.portion(plan.start_share)) or random_sizes(task)
    if plan.rounds and sums.protocol.noise_at == "silo":
        rate, steps = options.sampling_rate, options.local_steps
        noise = sums.silo_noise_multiplier(plan.gradient_share, rate, steps * plan.rounds)
        release = Release(name="dp-sgd in silos", noise_multiplier=noise, sampling_rate=rate, steps=steps)
        sums.note(release, Shape.vector(head * (2 * rank + 1)), _weights(sizes), times=plan.rounds)
    elif plan.rounds:
        release = sums.release_of("gradient", plan.gradient_share / plan.rounds)
        shape = Shape(terms=(sizes, sizes, (head, 1)), cap=1)
        sums.note(release, shape, _weights(sizes), plan.fraction, plan.rounds)
    if plan.checks:
        vote = sums.release_of(Vote.name, CHECK_SHARE)
        sums.note(vote, Shape.vector(1), 2 * _model(task, sizes), plan.fraction, len(plan.checks))
    return sizes


def _weights(sizes: Sizes) -> bytes:
    """As long as a broadcast of two float32 matrices, a bias and the head's places."""
    head, rank = sizes
    return bytes(4 * head * (2 * rank + 3))


def _model(task: Task, sizes: Sizes) -> bytes:
    """A whole model also has each item's popularity."""
    return _weights(sizes) + bytes(4 * len(task.catalogue))


REHEARSALS = {"spectral": spectral, "dp-sgd": gradient}
