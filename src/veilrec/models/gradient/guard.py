"""A check of each noisy sum for items that move further than their popularity can explain."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import median_filter

from veilrec.models.gradient.objective import Weights

_NEIGHBOURS = 31
# How many times further than its neighbours an honest item may move.
_LEEWAY = 5.0
_NOISE_DEVIATIONS = 5.0


class ItemGuard:
    """Holds each item's running total of gradients to what items of a like private count have.

    A total catches a steady push, which one round's noise would hide, as well as a jump.
    """

    def __init__(self, names: Sequence[str], counts: np.ndarray) -> None:
        self._names, self._order = names, np.argsort(-counts, kind="stable")
        self._total: np.ndarray | float = 0.0
        self._variance = 0.0
        self.suspects = np.zeros(len(counts), bool)

    def restart(self) -> None:
        self._total, self._variance = 0.0, 0.0

    def checked(self, gradients: Weights, noise: float) -> Weights:
        """`gradients`, whose entries have noise of deviation `noise`, with the items' rows held back."""
        gradients = _possible(gradients, noise)
        parts = [gradients[name].reshape(len(self._order), -1) for name in self._names]
        total = self._total + np.hstack(parts)
        self._variance += noise**2
        norms = np.linalg.norm(total, axis=1)
        limits = self._limits(norms, total.shape[1])
        over = norms > limits
        total[over] *= (limits[over] / norms[over])[:, None]
        self.suspects |= over
        allowed = np.hsplit(total - self._total, np.cumsum([part.shape[1] for part in parts[:-1]]))
        self._total = total
        return gradients | {
            name: rows.reshape(gradients[name].shape) for name, rows in zip(self._names, allowed, strict=True)
        }

    def _limits(self, norms: np.ndarray, columns: int) -> np.ndarray:
        typical = np.empty_like(norms)
        typical[self._order] = median_filter(norms[self._order], _NEIGHBOURS, mode="mirror")
        signal = np.sqrt(np.maximum(typical**2 - self._variance * columns, 0))
        noise = math.sqrt(self._variance)
        return np.hypot(_LEEWAY * signal, noise * math.sqrt(columns)) + _NOISE_DEVIATIONS * noise


def _possible(gradients: Weights, noise: float) -> Weights:
    """A mean of clipped gradients has a norm of at most 1. Unverified reports can forge a longer one."""
    flat = np.concatenate([gradient.ravel() for gradient in gradients.values()], dtype=float)
    limit = 1 + noise * (math.sqrt(len(flat)) + _NOISE_DEVIATIONS)
    scale = limit / max(limit, float(np.linalg.norm(flat)))
    return {name: gradient * scale for name, gradient in gradients.items()}
