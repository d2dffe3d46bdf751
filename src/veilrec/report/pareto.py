"""The Pareto front of two merits."""

from collections.abc import Iterable

Merits = tuple[float, float]


def unbeaten(points: Iterable[Merits]) -> list[Merits]:
    """The distinct points that no other beats on one merit and matches on the other, in rising order."""
    kept: list[Merits] = []
    for point in sorted(points, reverse=True):
        if not kept or point[1] > kept[-1][1]:
            kept.append(point)
    return kept[::-1]
