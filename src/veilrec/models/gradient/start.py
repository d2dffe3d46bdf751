"""The first weights, and how far each parameter moves in a step."""

import math
from dataclasses import replace

import numpy as np

from veilrec.models import spectral
from veilrec.models.base import Task, Trained
from veilrec.models.factors import FactorModel
from veilrec.models.gradient.objective import Objective, Weights
from veilrec.models.options import ModelOptions

SPREAD = 2.0
CAPTURED = 0.55
LOG_VARIANCE = -4.0
THROUGH = 0.4
RANDOM = 0.1
RANDOM_E = 1.0
G_E, G_B, G_IN, G_MB, G_ADV = 0.3, 0.3, 0.3, 0.1, 1.0


def spectral_start(task: Task, share: float) -> Trained:
    """The spectral trainer on `share` of the budget. For a random start, it only counts the items."""
    options = task.options
    asked = (
        ModelOptions(rounds=0)
        if options.start == "random"
        else ModelOptions(rank=options.rank, head=options.head)
    )
    return spectral.train(replace(task, sums=task.sums.portion(share), options=asked))


def first_weights(objective: Objective, start: FactorModel | None, rng: np.random.Generator) -> Weights:
    """A network that ranks as `start` does, or nearly by popularity. Latent entries have a variance near 1."""
    shapes = objective.turned(objective.blank_network().state_dict())
    weights = {
        name: rng.normal(0, like.shape[1] ** -0.5, like.shape) if like.dim() == 2 else np.zeros(like.shape)
        for name, like in shapes.items()
    }
    items, rank = len(objective.head), objective.rank
    if start is None:
        encoder = rng.normal(0, RANDOM_E, (items, rank))
        factors, bias = rng.normal(0, RANDOM * rank**-0.5, (items, rank)), objective.log_popularity
    else:
        encoder, factors, bias = _as_logits(start, rank)

    # Hidden layers pass the factors through their first units, at a scale where tanh is nearly linear.
    # Their other units start with random inputs and no effect.
    through = THROUGH if objective.hidden else 1.0
    weights[objective.input_matrix][:, :rank] = encoder * through
    for layer in objective.encoder_layers[1:] + objective.decoder_layers[:-1]:
        matrix = weights[f"{layer}.weight"]
        scale = {"mean": 1 / through, "decoder.0": through}.get(layer, 1.0)
        matrix[:rank] = scale * np.eye(rank, matrix.shape[1])
    weights["scores.weight"][:] = 0
    weights["scores.weight"][:, :rank] = factors / through
    weights["scores.bias"][:] = bias
    if objective.is_vae:
        weights["log_variance.weight"][:] = 0
        weights["log_variance.bias"][:] = LOG_VARIANCE
    if objective.adversary_column:
        weights["adversary.guess.weight"][:] = 0
    return {name: array.astype(np.float32) for name, array in weights.items()}


def _as_logits(start: FactorModel, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Spectral scores rebuild a history of norm 1. A softmax needs them far larger."""
    encoder, factors = start.encoder[:, :rank], start.factors[:, :rank]
    largest = np.linalg.norm(np.linalg.qr(encoder, "r") @ factors.T, 2)
    temperature = SPREAD * math.sqrt(len(factors)) / largest
    deviation = CAPTURED * largest / np.linalg.norm(factors)
    return encoder / deviation, factors * deviation * temperature, start.bias * temperature


def gains(objective: Objective, weights: Weights) -> dict[str, float]:
    """What multiplies each parameter's gradient, and then its step, so that all move scores about alike.

    With no hidden layer the variance's matrix is left out, which keeps a report a third smaller.
    """
    through = THROUGH if objective.hidden else 1.0
    width = math.sqrt(objective.rank)
    chosen = {}
    for name, array in weights.items():
        share = G_ADV if name.startswith("adversary") else G_IN
        chosen[name] = share / math.sqrt(array[0].size) if array.ndim == 2 else share * G_MB / G_IN
    chosen[objective.input_matrix] = G_E * width * through
    chosen["scores.weight"] = 1 / (width * through)
    chosen["scores.bias"] = G_B
    if not objective.hidden:
        chosen.pop("log_variance.weight", None)
    return chosen
