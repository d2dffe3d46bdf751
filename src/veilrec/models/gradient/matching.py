"""Linear maps that give every group the same latent covariance, and change scores as little as they can."""

import math
from functools import reduce

import numpy as np

from veilrec.models.mult_vae import MultVae

# Directions with less than this part of the largest variance hold only rounding, and are left alone.
_FLAT = 1e-4


def score_metric(model: MultVae) -> np.ndarray:
    """How much a move of the latent vector changes the scores of popular items, with tanh taken as linear."""
    slopes = reduce(np.matmul, (matrix.astype(float) for matrix, _ in model.decoder))
    weights = model.popularity[model.head].clip(min=1)
    slopes = slopes - np.average(slopes, axis=1, weights=weights)[:, None]
    return slopes * weights @ slopes.T


def matching_maps(
    covariances: np.ndarray, sizes: np.ndarray, noises: np.ndarray, metric: np.ndarray
) -> list[np.ndarray]:
    """For each group, the matrix that takes its centred vectors to the pooled covariance.

    `noises` has the deviation of the privacy noise in an entry of each group's covariance.
    """
    identity = np.eye(len(metric))
    covariances = covariances + (_FLAT * np.linalg.norm(covariances, 2, axis=(1, 2)).max() + 1e-12) * identity
    pooled = np.average(covariances, axis=0, weights=sizes)
    root = _power(pooled, 0.5)
    worth, axes = np.linalg.eigh(root @ metric @ root)
    # Whitened coordinates, with the direction that matters most to scores last.
    into, back = np.linalg.solve(root, axes), axes.T @ root
    # The sample is large enough for the covariance of this many directions, so those are matched in full.
    doubtful = np.arange(len(metric)) < len(metric) - math.sqrt(sizes.min())
    maps = []
    for covariance, size, noise in zip(covariances, sizes, noises, strict=True):
        excess = into.T @ covariance @ into - identity
        sampling = len(metric) * (len(metric) + 1) / size
        error = (sampling + (noise * np.square(into).sum()) ** 2) * (1 - size / sizes.sum())
        # Matching what is only error would itself mark the group (shrinkage as in Ledoit and Wolf 2004).
        trust = np.where(doubtful, math.sqrt(1 - error / max(error, np.square(excess).sum())), 1)
        own = identity + excess * np.outer(trust, trust)
        # Any rotation after whitening matches the covariance. This one keeps scores closest.
        left, _, right = np.linalg.svd(_power(own, 0.5) * worth.clip(min=_FLAT * worth[-1] + 1e-12))
        maps.append(into @ _power(own, -0.5) @ left @ right @ back)
    return maps


def _power(symmetric: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(symmetric)
    return vectors * values.clip(min=1e-12) ** exponent @ vectors.T
