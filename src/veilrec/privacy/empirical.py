"""A statistical lower bound on epsilon, from guesses at who took part in one run.

The test is that of Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run" (2023).
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

# The guesser may abstain. These shares of the surest guesses are each tested, with a Bonferroni correction.
_GUESSED = (0.02, 0.1, 0.3, 1.0)
_LARGEST_EPSILON = 30.0


def lower_bound(scores: np.ndarray, members: np.ndarray, delta: float, confidence: float) -> float:
    """Each canary was a member by a fair coin. A higher score is a surer guess that it was."""
    ranked = members[np.argsort(scores, kind="stable")]
    significance = (1 - confidence) / len(_GUESSED)
    bounds = []
    for share in _GUESSED:
        half = max(1, int(share * len(ranked) / 2))
        right = int(np.sum(~ranked[:half]) + np.sum(ranked[-half:]))
        bounds.append(_refuted_epsilon(len(ranked), 2 * half, right, delta, significance))
    return max(bounds)


def best_possible(canaries: int, delta: float, confidence: float) -> float:
    """The bound if every guess were right. A claim above it cannot be tested with so few canaries."""
    members = np.arange(canaries) >= canaries // 2
    return lower_bound(members.astype(float), members, delta, confidence)


def _refuted_epsilon(canaries: int, guesses: int, right: int, delta: float, significance: float) -> float:
    """The largest epsilon under which so many right guesses would be too unlikely."""

    def surprise(epsilon: float) -> float:
        at_least = binom.sf(right - 1 - np.arange(right + 1), guesses, expit(epsilon))
        slope = np.max((at_least[1:] - at_least[0]) / np.arange(1, right + 1), initial=0)
        return at_least[0] + 2 * canaries * delta * slope - significance

    return 0.0 if surprise(0) >= 0 else float(brentq(surprise, 0, _LARGEST_EPSILON))
