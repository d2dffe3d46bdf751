"""User groups, and the gap between them."""

from collections.abc import Collection, Mapping, Sequence
from itertools import permutations

import numpy as np
import scipy

from veilrec.errors import SettingsError
from veilrec.evaluation.figures import CONFIDENCE, UNKNOWN, Figure
from veilrec.privacy.groups import MAX_GROUPS

# A band of activity with fewer users than this many deviations of the noise is left out.
_CLEAR_BAND = 2.5


def column_named(name: str, columns: Collection[str], owners: str) -> str:
    """The attribute `name` in any case. `owners` is "users" or "items"."""
    for column in columns:
        if column.lower() == name.lower():
            return column
    known = ", ".join(columns) or f"none; give a table with --{owners}"
    raise SettingsError(f"the {owners} have no attribute {name!r} (they have {known})")


def check_groups(column: str, names: Sequence[str]) -> None:
    if not 2 <= len(names) <= MAX_GROUPS:
        raise SettingsError(
            f"a comparison needs 2 to {MAX_GROUPS} groups, and {column!r} has {len(names):,}; "
            "choose another --group, or list them with --group-names"
        )


def recgap(means: np.ndarray) -> np.ndarray:
    """The mean absolute difference over all pairs of groups (Melchiorre et al. 2021). Groups are axis 0."""
    count = len(means)
    return (2 * np.arange(count) - count + 1) @ np.sort(means, axis=0) / (count * (count - 1) / 2)


def clearest_gap(groups: Mapping[str, tuple[float, float]]) -> list[str] | None:
    """The worse and the better of the two groups that differ most clearly, if they do so beyond chance.

    Each group has a mean and its standard error. The bar rises with the number of pairs (Bonferroni).
    """
    known = {name: own for name, own in groups.items() if not np.isnan(own[0])}
    scores = {
        (worse, better): (high - low) / max(np.hypot(error, other), 1e-12)
        for (worse, (low, error)), (better, (high, other)) in permutations(known.items(), 2)
    }
    if not scores:
        return None
    pair = max(scores, key=scores.__getitem__)
    return list(pair) if scores[pair] > -scipy.special.ndtri((1 - CONFIDENCE) / len(scores)) else None


def recgap_figure(draws: Sequence[np.ndarray]) -> Figure:
    """From each group's draws of a mean.

    Noise moves a gap by at most the gap of the noise. Percentiles of the gap itself could never reach 0.
    """
    known = np.array([own for own in draws if not np.isnan(own[0])])
    if len(known) < 2:
        return UNKNOWN
    gap = float(recgap(known[:, 0]))
    radius = float(np.quantile(recgap(known - known[:, :1]), CONFIDENCE))
    return Figure(gap, gap - radius, gap + radius).within(0, 1)


def matched_recgap(groups: Sequence[tuple[np.ndarray, np.ndarray]]) -> Figure:
    """RecGap among users of like activity: that of the groups' effects, by least squares on group and band.

    Each group has draws of its mean, and of its sums in each band of the metric and then of 1 - the metric.
    With two groups, it is the Mantel-Haenszel mean of their differences within the bands.
    """
    known = [own for own in groups if not np.isnan(own[0][0])]
    if len(known) < 2:
        return UNKNOWN
    means, cells = (np.stack(own, axis=1) for own in zip(*known, strict=True))
    sums, rests = np.split(cells, 2, axis=2)
    in_bands = (sums + rests).sum(1)
    used = in_bands[0] > np.maximum(0.5, _CLEAR_BAND * in_bands.std(0))
    sums, counts = sums[..., used], (sums + rests)[..., used].clip(min=0)
    shares, identity = counts / counts.sum(2, keepdims=True).clip(min=1e-9), np.eye(used.sum())
    spread = counts.sum(1)[..., None] * identity - counts.swapaxes(1, 2) @ shares
    # The groups' effects can be told from the bands' only if shared bands link all of them.
    if not used.any() or np.linalg.matrix_rank(spread[0], tol=0.01) < used.sum() - 1:
        return UNKNOWN
    within = (sums - shares * sums.sum(2, keepdims=True)).sum(1)
    effects = np.linalg.solve(spread + 1e-6 * identity, within[..., None])
    return recgap_figure(list((means - (shares @ effects)[..., 0]).T))
