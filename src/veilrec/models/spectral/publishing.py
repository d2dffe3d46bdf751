"""From loadings and counts to the model that devices score with."""

import numpy as np

from veilrec.models.factors import FactorModel
from veilrec.models.spectral.counts import Counts

# Enough to order the list of a user with no head item, and too little to sway anyone else's.
LEAST_BIAS = 0.02


def taste_model(counts: Counts, factors: np.ndarray, energy: np.ndarray, clarity: float) -> FactorModel:
    """`factors` and `energy` are those of the most popular items."""
    # The less clear the tastes, the more popularity counts.
    bias = max(LEAST_BIAS, 0.4 / max(clarity, 2))
    return FactorModel(
        popularity=counts.expected.astype(np.float32),
        head=counts.order[: len(factors)],
        encoder=_encoder(factors, energy, counts.users),
        factors=factors,
        bias=bias * energy / np.linalg.norm(energy),
    )


def popularity_model(counts: Counts, size: int, rank: int) -> FactorModel:
    """With factors of zero, so that a gradient trainer can start from it too."""
    head, popularity = counts.order[:size], counts.expected.astype(np.float32)
    nothing = np.zeros((len(head), rank), np.float32)
    bias = popularity[head] / max(np.linalg.norm(popularity[head]), counts.vote)
    return FactorModel(popularity=popularity, head=head, encoder=nothing, factors=nothing, bias=bias)


def _encoder(factors: np.ndarray, energy: np.ndarray, users: int) -> np.ndarray:
    """Ridge regression of a history on the factors.

    Popular items vary more and so weigh less. The fewer users for each item, the more ridge.
    """
    weighted = factors / (energy.mean() * (energy / energy.mean())[:, None] ** 0.4).astype(float)
    ridge = (1 + 2 * len(energy) / users) * np.eye(factors.shape[1])
    return np.ascontiguousarray(np.linalg.solve(factors.T @ weighted + ridge, weighted.T).T, np.float32)
