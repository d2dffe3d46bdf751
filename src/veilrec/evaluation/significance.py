"""Paired tests of which recommender is better on the same users, corrected for many comparisons."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from scipy.special import stdtr

LEVEL = 0.05

Name = TypeVar("Name", bound=Hashable)
Samples = Mapping[int, np.ndarray]
"""For each seed, a value for each user, or NaN."""


@dataclass(frozen=True)
class Contrast(Generic[Name]):
    first: Name
    second: Name
    difference: float
    p: float
    corrected_p: float = 1.0


def paired(first: Samples, second: Samples) -> tuple[float, float]:
    """The mean difference, and the two-sided p of a paired t-test over users, on the seeds that both have.

    One training's noise moves many users together, so the variance between seeds is added, with
    Satterthwaite's degrees of freedom. That counts some of it twice, which errs on the safe side.
    """
    seeds = sorted(first.keys() & second.keys())
    gaps = np.ma.masked_invalid(np.array([first[seed] - second[seed] for seed in seeds], float))
    if not gaps.count():
        return math.nan, 1.0
    users, runs = gaps.mean(0).compressed(), gaps.mean(1).compressed()
    parts = [(own.var(ddof=1) / len(own), len(own) - 1) for own in (users, runs) if len(own) > 1]
    difference, variance = float(runs.mean()), sum(own for own, _ in parts)
    if not variance:
        # All differences are the same, and this is their sign test.
        return difference, 2.0 ** (1 - len(users)) if difference else 1.0
    freedom = variance**2 / sum(own**2 / degrees for own, degrees in parts)
    return difference, float(2 * stdtr(freedom, -abs(difference) / math.sqrt(variance)))


def contrasts(
    samples: Mapping[Name, Samples], pairs: Iterable[tuple[Name, Name]], family: int
) -> list[Contrast[Name]]:
    """The tests of `pairs`, the clearest first, with Holm's (1979) correction for a `family` of tests.

    Where the pairs were picked after seeing the results, the family is all that could have been picked.
    """
    found = [Contrast(first, second, *paired(samples[first], samples[second])) for first, second in pairs]
    found.sort(key=lambda own: own.p)
    corrected = np.maximum.accumulate([min(1.0, own.p * (family - at)) for at, own in enumerate(found)])
    return [replace(own, corrected_p=float(p)) for own, p in zip(found, corrected, strict=True)]
