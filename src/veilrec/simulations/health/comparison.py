"""The two frontiers against each other. Equal lambdas mean nothing, so they are compared at equal reward."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from veilrec.report.pareto import unbeaten

Point = dict[str, Any]
_LEVELS = 21


def efficient(points: Sequence[Point], kind: str) -> np.ndarray:
    """Rows of (reward, CVaR), both rising: those of an agent's points that none of its others beats."""
    merits = ((point["reward"], -point["cvar"]) for point in points if point["agent"] == kind)
    return np.array([(reward, -safety) for reward, safety in unbeaten(merits)])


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
