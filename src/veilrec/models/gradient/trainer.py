"""The dp-sgd trainer, for both models (docs/gradient-training.md)."""

from dataclasses import replace

import numpy as np

from veilrec.errors import SettingsError
from veilrec.models.base import Task, Trained
from veilrec.models.factors import FactorModel
from veilrec.models.gradient.guard import ItemGuard
from veilrec.models.gradient.objective import Objective, Weights, torch_device
from veilrec.models.gradient.optimizer import ServerOptimizer
from veilrec.models.gradient.plan import CHECK_SHARE, Plan, random_sizes
from veilrec.models.gradient.sources import InSilos, OneStep
from veilrec.models.gradient.start import first_weights, gains, spectral_start
from veilrec.models.validation import collapsed

DECAY = 0.0


def train(task: Task) -> Trained:
    _check(task)
    plan = Plan.of(task)
    begun = spectral_start(task, plan.start_share)
    popularity = begun.model.popularity
    start = begun.model if isinstance(begun.model, FactorModel) and begun.model.factors.any() else None
    objective = _objective(task, popularity, start)
    weights = first_weights(objective, start, task.rng)
    choices = {
        "start": plan.start,
        "head": len(objective.head),
        "rank": objective.rank,
        "rounds": plan.rounds,
    }
    begun = replace(begun, model=objective.model(weights, popularity), choices=choices)
    return _descend(task, plan, objective, weights, begun) if plan.rounds else begun


def _check(task: Task) -> None:
    """Refuse what cannot work before any budget is spent."""
    options = task.options
    torch_device(options.device)
    if task.sums.protocol.noise_at != "silo" and (
        unused := options.changed(["local_steps", "sampling_rate"])
    ):
        raise SettingsError(f"{unused[0]} needs --noise-at silo: otherwise a round is a single step")
    if options.hidden and options.rank and options.rank > min(options.hidden):
        raise SettingsError("--rank cannot be above the width of a --hidden layer")


def _objective(task: Task, popularity: np.ndarray, start: FactorModel | None) -> Objective:
    options = task.options
    if start is None:
        size, rank = random_sizes(task, len(popularity))
        head = np.argsort(-popularity, kind="stable")[:size]
    else:
        head, rank = start.head, start.rank
    counts = popularity[head]
    return Objective(
        loss="multinomial" if options.model == "mult-vae" else options.loss,
        head=head,
        log_popularity=np.log(np.maximum(counts / max(counts.max(), 1e-9), 1e-4)),
        rank=min([rank, *options.hidden]),
        input_dropout=options.input_dropout,
        hidden=options.hidden,
        beta=options.beta,
        apr=options.apr,
        popularity_penalty=options.popularity_penalty,
        adversary_column=options.adversary_column,
        adversary_groups=options.adversary_groups,
        reversal=options.adversary_weight,
        device=options.device,
    )


def _descend(task: Task, plan: Plan, objective: Objective, weights: Weights, begun: Trained) -> Trained:
    options, sums, popularity = task.options, task.sums, begun.model.popularity
    scales = gains(objective, weights)
    source = (InSilos if sums.protocol.noise_at == "silo" else OneStep)(task, plan, scales)
    step_size = options.step_scale * plan.step_size(source.noise)
    optimizer = ServerOptimizer(options.optimizer, weights, scales)
    guard = ItemGuard(objective.item_parameters, popularity[objective.head])
    approved, unchecked, rollbacks = weights, [], list(begun.rollbacks)
    for done in range(1, plan.rounds + 1):
        unchecked.append(len(sums.rounds))
        annealed = replace(objective, beta=objective.beta * min(1.0, 2 * done / plan.rounds))
        size = step_size * (1 - DECAY * (done - 1) / plan.rounds)
        estimate = source(annealed, weights, size)
        gradients = guard.checked(estimate.gradients, estimate.noise) if task.defend else estimate.gradients
        weights = optimizer.step(gradients, size)
        if done in plan.checks:
            before, after = objective.model(approved, popularity), objective.model(weights, popularity)
            if collapsed(sums, before, after, CHECK_SHARE, plan.fraction):
                rollbacks += unchecked
                weights, step_size = approved, step_size / 2
                optimizer = ServerOptimizer(options.optimizer, weights, scales)
                guard.restart()
            approved, unchecked = weights, []
    return Trained(
        objective.model(weights, popularity),
        begun.choices | {"step_size": step_size, "clip": source.clip},
        begun.notes,
        tuple(sorted({*begun.suspects, *objective.head[guard.suspects].tolist()})),
        tuple(rollbacks),
    )
