"""The first weights, and how far each parameter moves in a step."""

import math

import numpy as np

from veilrec.models.factors import FactorModel
from veilrec.models.gradient.objective import Objective, Weights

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
