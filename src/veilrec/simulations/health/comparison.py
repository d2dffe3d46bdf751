"""The two frontiers against each other. Equal lambdas mean nothing, so they are compared at equal reward."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Point = dict[str, Any]
_LEVELS = 21


def efficient(points: Sequence[Point], kind: str) -> np.ndarray:
    """Rows of (reward, CVaR), both rising: those of an agent's points that none of its others beats."""
    own = [(point["reward"], point["cvar"]) for point in points if point["agent"] == kind]
    kept: list[tuple[float, float]] = []
    for reward, risk in sorted(own, key=lambda pair: (-pair[0], pair[1])):
        if not kept or risk < kept[-1][1]:
            kept.append((reward, risk))
    return np.array(kept[::-1])


def at_equal_reward(points: Sequence[Point]) -> dict[str, Any] | None:
    """Each frontier's CVaR, interpolated over the rewards that both reach, or None if there are none."""
    fronts = {kind: efficient(points, kind) for kind in ("average", "cvar")}
    low, high = max(front[0, 0] for front in fronts.values()), min(front[-1, 0] for front in fronts.values())
    if low >= high:
        return None
    rewards = np.linspace(low, high, _LEVELS)
    average, tail = (np.interp(rewards, *front.T) for front in fronts.values())
    if not average.all():
        return None
    return {
        "rewards": rewards.tolist(),
        "cvar": {"average": average.tolist(), "cvar": tail.tolist()},
        "mean_reduction": float(np.mean(1 - tail / average)),
    }
