"""The dp-sgd trainer, for both models (docs/reference/gradient-training.md)."""

from dataclasses import replace

import numpy as np
import torch

from veilrec.errors import SettingsError
from veilrec.models.base import Popularity, Task, Trained
from veilrec.models.factors import FactorModel
from veilrec.models.gradient.erasure import erased, present_groups
from veilrec.models.gradient.objective import Objective, Weights, loss_of
from veilrec.models.gradient.plan import CHECK_SHARE, ERASURE_SHARE, GROUPS_SHARE, Plan, random_sizes
from veilrec.models.gradient.start import first_weights, gains
from veilrec.models.gradient.steps import InSilos, ItemGuard, OneStep, ServerOptimizer
from veilrec.models.mult_vae import MultVae
from veilrec.models.spectral.plan import RANK_GROWTH
from veilrec.models.spectral.trainer import train as train_spectral
from veilrec.models.validation import collapsed

# The reversal scale at an --adversary-weight of 1.
_REVERSAL = 100.0
# No item counts as rarer than this share of the most popular one.
_LEAST_POPULARITY = 1e-4
_TOO_THIN = "The spectral start found no tastes, so training began from popularity."
_READS = "The encoder's last step reads each user's own {} on their device, so their list depends on it."
_BLIND = (
    "Only the groups' means were made equal: they have too few users to match covariances at this budget."
)


def train(task: Task) -> Trained:
    if task.options.device == "cuda" and not torch.cuda.is_available():
        raise SettingsError("--device cuda needs a GPU and a CUDA build of torch, and there is none here")
    options, plan = task.options, Plan.of(task)
    groups = present_groups(task, GROUPS_SHARE) if options.adversary_column else {}
    begun = train_spectral(plan.start(task))
    popularity = begun.model.popularity
    start = begun.model if isinstance(begun.model, FactorModel) and begun.model.factors.any() else None
    objective = _objective(task, plan, popularity, start, list(groups))
    weights = first_weights(objective, start, task.rng)
    trained = replace(
        begun,
        model=objective.model(weights, popularity),
        choices={
            "start": options.start,
            "head": len(objective.head),
            "rank": objective.rank,
            "rounds": plan.rounds,
        },
        notes=(_TOO_THIN,) if start is None and options.start == "spectral" else begun.notes,
    )
    if plan.rounds:
        trained = _descend(task, plan, objective, weights, trained)
    if groups and isinstance(trained.model, MultVae):
        model = erased(task, trained.model, groups, ERASURE_SHARE)
        trained = replace(
            trained,
            model=model,
            choices=trained.choices | {"adversary_groups": list(groups), "reads_attribute": model.attribute},
            notes=(*trained.notes, _READS.format(model.attribute) if model.attribute else _BLIND),
        )
    return trained


def _objective(
    task: Task, plan: Plan, popularity: np.ndarray, start: FactorModel | None, groups: list[str]
) -> Objective:
    options = task.options
    if start is None:
        size, rank = random_sizes(task)
        head = np.argsort(-popularity, kind="stable")[:size]
    else:
        head, rank = start.head, start.rank
        if groups and task.sums.is_private and not options.rank:
            # Noise would hide the groups' difference in the weak directions, and it would stay there.
            rank = min(rank, max(2, rank // RANK_GROWTH))
    counts = popularity[head]
    return Objective(
        loss=loss_of(options.model, options.loss),
        head=head,
        log_popularity=np.log(np.maximum(counts / max(counts.max(), 1e-9), _LEAST_POPULARITY)),
        rank=min([rank, *options.hidden]),
        input_dropout=options.input_dropout or plan.recipe.input_dropout,
        hidden=options.hidden,
        beta=options.beta,
        apr=options.apr,
        popularity_penalty=options.popularity_penalty,
        adversary_column=options.adversary_column,
        adversary_groups=groups,
        reversal=_REVERSAL * options.adversary_weight,
        device=options.device,
    )


def _descend(task: Task, plan: Plan, objective: Objective, weights: Weights, begun: Trained) -> Trained:
    options, sums, popularity = task.options, task.sums, begun.model.popularity
    scales = gains(objective, weights, plan.recipe.encoder_gain)
    source = (InSilos if sums.protocol.noise_at == "silo" else OneStep)(task, plan, scales)
    step_size = options.step_scale * plan.step_size(source.noise)
    optimizer = ServerOptimizer(options.optimizer, weights, scales)
    guard = ItemGuard(objective.item_parameters, popularity[objective.head])
    approved = weights
    unchecked: list[int] = []
    discarded: list[int] = []
    for done in range(1, plan.rounds + 1):
        unchecked.append(len(sums.rounds))
        annealed = replace(objective, beta=objective.beta * min(1.0, 2 * done / plan.rounds))
        size = step_size * plan.cooling(done)
        estimate = source(annealed, weights, size)
        gradients = guard.checked(estimate.gradients, estimate.noise) if task.defend else estimate.gradients
        weights = optimizer.step(gradients, size)
        if done not in plan.checks:
            continue
        # A vote against the model before a mitigation would only undo it.
        rival = Popularity.of(popularity) if plan.mitigates else objective.model(approved, popularity)
        if collapsed(sums, rival, objective.model(weights, popularity), CHECK_SHARE, plan.fraction):
            discarded += unchecked
            weights, step_size = approved, step_size / 2
            optimizer = ServerOptimizer(options.optimizer, weights, scales)
            guard.restart()
        approved, unchecked = weights, []
    undone = (
        f"Users' votes undid {len(discarded)} of {plan.rounds} gradient rounds, whose budget stays spent."
    )
    return Trained(
        objective.model(weights, popularity),
        begun.choices | {"step_size": step_size, "clip": source.clip},
        (*begun.notes, undone) if discarded else begun.notes,
        tuple(sorted({*begun.suspects, *objective.head[guard.suspects].tolist()})),
        (*begun.rollbacks, *discarded),
    )
