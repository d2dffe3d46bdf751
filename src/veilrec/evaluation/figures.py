"""A number with its 95% interval, and trees of those as JSON."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Figure:
    """An exact figure's interval is the value itself. All three are NaN where there is nothing to tell."""

    value: float
    low: float
    high: float

    @classmethod
    def exactly(cls, value: float) -> Self:
        return cls(value, value, value)

    @classmethod
    def of(cls, draws: np.ndarray) -> Self:
        """From an estimate, followed by what it would be with the noise drawn again."""
        low, high = np.quantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        return cls(draws[0], low, high)

    def within(self, low: float, high: float) -> Self:
        return type(self)(*np.clip([self.value, self.low, self.high], low, high))


UNKNOWN = Figure.exactly(np.nan)


def values(tree: Any) -> Any:
    """The tree with a number, or None, for each figure."""
    if isinstance(tree, dict):
        return {key: values(branch) for key, branch in tree.items()}
    if isinstance(tree, Figure):
        return None if np.isnan(tree.value) else float(tree.value)
    return tree


def intervals(tree: dict[str, Any]) -> dict[str, Any]:
    """The tree's known figures alone, each as [low, high]."""
    found: dict[str, Any] = {}
    for key, branch in tree.items():
        if isinstance(branch, Figure) and not np.isnan(branch.value):
            found[key] = [float(branch.low), float(branch.high)]
        elif isinstance(branch, dict) and (inner := intervals(branch)):
            found[key] = inner
    return found


def with_intervals(tree: Any, bounds: Any) -> Any:
    """The inverse of `values` and `intervals`. A number that has no interval stays a number."""
    if isinstance(tree, dict):
        return {key: with_intervals(branch, (bounds or {}).get(key)) for key, branch in tree.items()}
    return Figure(tree, *bounds) if bounds else tree


Merits = tuple[float, float]


def unbeaten(points: Iterable[Merits]) -> list[Merits]:
    """The distinct points that no other beats on one merit and matches on the other, in rising order."""
    kept: list[Merits] = []
    for point in sorted(points, reverse=True):
        if not kept or point[1] > kept[-1][1]:
            kept.append(point)
    return kept[::-1]
