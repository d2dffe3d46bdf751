"""The dp-sgd trainer for both models, and its first weights (docs/reference/gradient-training.md)."""

import math
from dataclasses import replace

import numpy as np
import torch

from veilrec.errors import SettingsError
from veilrec.models.base import Popularity, Task, Trained
from veilrec.models.factors import FactorModel
from veilrec.models.gradient.erasure import erased, present_groups
from veilrec.models.gradient.objective import Objective, Weights, loss_of
from veilrec.models.gradient.plan import CHECK_SHARE, ERASURE_SHARE, GROUPS_SHARE, Plan, random_sizes
from veilrec.models.gradient.steps import InSilos, ItemGuard, OneStep, ServerOptimizer
from veilrec.models.mult_vae import MultVae
from veilrec.models.spectral.plan import RANK_GROWTH
from veilrec.models.spectral.trainer import train as train_spectral
from veilrec.models.validation import better_earlier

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
        gradients, noise = source(annealed, weights, size)
        gradients = guard.checked(gradients, noise) if task.defend else gradients
        weights = optimizer.step(gradients, size)
        if done not in plan.checks:
            continue
        # A vote against the model before a mitigation would only undo it.
        rival = Popularity.of(popularity) if plan.mitigates else objective.model(approved, popularity)
        latest = objective.model(weights, popularity)
        if better_earlier(sums, [rival], latest, CHECK_SHARE, plan.fraction) is not None:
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


# What multiplies the spectral scores of a head of 400 items, so that they sit near each loss's minimum.
_TEMPERATURES = {"multinomial": 42.0, "pointwise": 55.0, "bpr": 30.0}
# The norm of the spectral scores of a typical history.
_SCORE_NORM = 0.55
_LOG_VARIANCE = -4.0
# Hidden layers pass the factors through at this scale, where tanh is nearly linear.
_THROUGH = 0.2
_RANDOM_SCALE = 0.12
_INNER_GAIN, _ITEM_BIAS_GAIN, _INNER_BIAS_GAIN = 0.1, 0.1, 0.03
# The adversary must learn faster than the encoder that it chases.
_ADVERSARY_SPEED = 80.0


def first_weights(objective: Objective, start: FactorModel | None, rng: np.random.Generator) -> Weights:
    """A network that ranks as `start` does, or else nearly by popularity."""
    shapes = objective.turned(objective.blank_network().state_dict())
    weights = {
        name: rng.normal(0, like.shape[1] ** -0.5, like.shape) if like.dim() == 2 else np.zeros(like.shape)
        for name, like in shapes.items()
    }
    items, rank = len(objective.head), objective.rank
    if start is None:
        encoder = rng.normal(0, _RANDOM_SCALE, (items, rank))
        factors, bias = rng.normal(0, _RANDOM_SCALE * rank**-0.5, (items, rank)), objective.log_popularity
    else:
        encoder, factors, bias = _as_logits(start, rank, _TEMPERATURES[objective.loss])

    # A hidden layer's first units carry the factors. Its others start with random inputs and no effect.
    through = _THROUGH if objective.hidden else 1.0
    weights[objective.input_matrix][:, :rank] = encoder * through
    for layer in objective.encoder_layers[1:] + objective.decoder_layers[:-1]:
        matrix = weights[f"{layer}.weight"]
        scale = {"mean": 1 / through, "decoder.0": through}.get(layer, 1.0)
        matrix *= through * math.sqrt(rank / len(matrix))
        matrix[:rank] = scale * np.eye(rank, matrix.shape[1])
    weights["scores.weight"][:] = 0
    weights["scores.weight"][:, :rank] = factors / through
    weights["scores.bias"][:] = bias
    if objective.is_vae:
        weights["log_variance.weight"][:] = 0
        weights["log_variance.bias"][:] = _LOG_VARIANCE
    if objective.adversary_column:
        weights["adversary.guess.weight"][:] = 0
    return {name: array.astype(np.float32) for name, array in weights.items()}


def _as_logits(start: FactorModel, rank: int, temperature: float) -> tuple[np.ndarray, ...]:
    """The same ranking, with scores large enough for a softmax and latent entries of a variance near 1."""
    encoder, factors = start.encoder[:, :rank], start.factors[:, :rank]
    largest = np.linalg.norm(np.linalg.qr(encoder, "r") @ factors.T, 2)
    temperature *= (len(factors) / 400) ** 0.25 / largest
    # The strongest factors would otherwise set the step size of the whole encoder.
    norms = np.linalg.norm(factors, axis=0)
    balance = np.sqrt(np.sqrt(np.mean(norms**2)) / np.maximum(norms, norms.max() / 100))
    scales = balance * _SCORE_NORM * largest / np.linalg.norm(factors)
    return encoder / scales, factors * scales * temperature, start.bias * temperature


def gains(objective: Objective, weights: Weights, encoder_gain: float) -> dict[str, float]:
    """What multiplies each parameter's gradient, and then its step, so that all move scores about alike.

    The item parameters come first. With no hidden layer the variance's matrix is left out, which keeps a
    report a third smaller.
    """
    width = math.sqrt(objective.rank) * (_THROUGH if objective.hidden else 1.0)
    chosen = {
        name: _INNER_GAIN / math.sqrt(array.shape[1]) if array.ndim == 2 else _INNER_BIAS_GAIN
        for name, array in weights.items()
    }
    chosen |= {name: gain * _ADVERSARY_SPEED for name, gain in chosen.items() if name.startswith("adversary")}
    if not objective.hidden:
        chosen.pop("log_variance.weight", None)
    of_items = dict(
        zip(objective.item_parameters, (1 / width, _ITEM_BIAS_GAIN, encoder_gain * width), strict=True)
    )
    return of_items | {name: gain for name, gain in chosen.items() if name not in of_items}
