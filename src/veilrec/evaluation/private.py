"""The audit as at most two private sums. The server sees noisy totals, and nobody's history or group."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtri

from veilrec.errors import SettingsError
from veilrec.evaluation.exposure import gini
from veilrec.evaluation.figures import CONFIDENCE, UNKNOWN, Figure
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.query import AuditQuery, half_cumulative
from veilrec.evaluation.summary import SMALLEST_GROUP, figures
from veilrec.models.base import Model
from veilrec.privacy.private_sum import NoisySum, PrivateSum

_DRAWS = 1000
# A count within this many deviations of zero is too uncertain to divide by.
_CLEAR_OF_NOISE = 5


def private_audit(
    sums: PrivateSum, model: Model, plan: AuditPlan, ask: Callable[..., AuditQuery] = AuditQuery
) -> dict[str, Any]:
    """A tree of figures with 95% intervals, for all of `sums`' budget; see `PrivateSum.portion`.

    The first sum finds VaR, and the second the mean excess over it, with everything else.
    `ask` makes the queries, for devices that re-rank their lists.
    """
    if sums.protocol.mechanism != "gaussian":
        raise SettingsError("a private audit needs gaussian noise; leave out --mechanism")
    model_state, plan_state = model.state(), plan.state()
    thresholds = np.zeros((len(plan.alphas), len(plan.group_names) + 1))
    risks, share = None, 0.0
    if plan.risk:
        query = ask(model_state, plan_state, None)
        first, second = (
            sum(own.claims.values()) for own in (query, ask(model_state, plan_state, thresholds))
        )
        share = first / (first + second)
        risks = _Released(query, sums(query, share))
        for row, alpha in zip(thresholds, plan.alphas, strict=True):
            groups = [*range(len(plan.group_names)), None]
            row[:] = np.nan_to_num([risks.quantile("risk histogram", alpha, group).value for group in groups])
    query = ask(model_state, plan_state, thresholds)
    totals = _Released(query, sums(query, 1 - share))
    return figures(plan, _Private(totals, risks or totals))


class _Released:
    """One noisy sum. Drawing its noise again is post-processing, so a fixed seed does no harm."""

    def __init__(self, query: AuditQuery, total: NoisySum) -> None:
        self.query, self.total = query, total

    def entries(self, name: str, group: int | None) -> tuple[np.ndarray, float]:
        """A block of the sum with its scale undone, and the deviation of its noise."""
        block = self.query.blocks[name, group is not None]
        start = block.start + (group or 0) * block.width
        entries = self.total.parts[0][start : start + block.width]
        return entries / block.scale, self.total.noise_std / block.scale

    def draws(self, name: str, group: int | None) -> np.ndarray:
        entries, deviation = self.entries(name, group)
        # By name, since a group's place would tell how many unpublished ones come before it.
        label = None if group is None else self.query.audited.group_names[group]
        rng = np.random.default_rng(zlib.crc32(repr((name, label)).encode()))
        noise = rng.normal(0, deviation, (_DRAWS, len(entries)))
        return entries + np.vstack([np.zeros(len(entries)), noise, -noise])

    def sum(self, name: str, group: int | None) -> np.ndarray:
        users = self.draws("users", group)[:, 0]
        if name == "users":
            return users
        measure, uncentred = self.query.measures[name], (self.draws(name, group)[:, 0] + users) / 2
        return users * measure.low + uncentred * (measure.high - measure.low)

    def tail_counts(self, name: str, group: int | None) -> np.ndarray:
        """Draws of the number of users at or above each edge, made to fall from edge to edge."""
        halves = self.draws(name, group)
        root, norm = half_cumulative(halves.shape[1])
        counts = np.pad(halves @ root.T * norm, ((0, 0), (0, 1)))
        above = np.maximum.accumulate(counts[:, ::-1], axis=1)[:, ::-1]
        return (above + np.minimum.accumulate(counts, axis=1).clip(min=0)) / 2

    def quantile(self, name: str, level: float, group: int | None) -> Figure:
        """Linear within a bin. The interval reaches to the edges of its bins, as users may tie anywhere."""
        counts, edges = self.tail_counts(name, group), np.asarray(self.query.measures[name].edges)
        if not _is_clear(counts[:, 0]):
            return UNKNOWN
        wanted = (1 - level) * counts[:, 0]
        bins = (counts[:, 1:-1] >= wanted[:, None] - 1e-3).sum(1)
        lower, upper = counts[0, bins[0]], counts[0, bins[0] + 1]
        inside = np.clip((lower - wanted[0]) / max(lower - upper, 1e-9), 0, 1)
        value = np.interp(bins[0] + inside, np.arange(len(edges)), edges)
        return Figure(
            value, min(Figure.of(edges[bins]).low, value), max(Figure.of(edges[bins + 1]).high, value)
        )


def _is_clear(counts: np.ndarray) -> bool:
    return bool(counts[0] > max(0.5, _CLEAR_OF_NOISE * counts.std()))


class _Private:
    def __init__(self, totals: _Released, risks: _Released) -> None:
        self._totals, self._risks, self._query = totals, risks, totals.query

    def size(self, group: int | None) -> Figure:
        return Figure.of(self._totals.sum("users", group)).within(0, np.inf)

    def too_small(self, group: int) -> bool:
        users = self._totals.sum("users", group)
        return round(users[0]) < SMALLEST_GROUP or not _is_clear(users)

    def mean(self, name: str, group: int | None = None) -> np.ndarray:
        measure = self._query.measures[name]
        counted = self._totals.sum(measure.per, group)
        if not _is_clear(counted) or (group is not None and self.too_small(group)):
            return np.array([np.nan])
        return (self._totals.sum(name, group) / counted).clip(measure.low, measure.high)

    def error(self, name: str, group: int) -> float:
        """No spread is released, but values from 0 to 1 with mean m have a variance of at most m (1 - m)."""
        draws = self.mean(name, group)
        variance = np.fmax(*(mean * (1 - mean) for mean in (draws[0], self.mean(name)[0])))
        return float(np.sqrt(draws.var() + variance / max(1, self._totals.sum("tested", group)[0])))

    def total(self, name: str, group: int) -> np.ndarray:
        return self._totals.draws(name, group)

    def gain(self, name: str) -> Figure:
        """The square of a difference of two values from 0 to 1 is at most their sum."""
        own, popular, users = self.mean(name), self.mean(f"popular {name}"), self._totals.sum("tested", None)
        gains = own - popular
        error = np.sqrt(gains.var() + (own[0] + popular[0]) / max(1, users[0]))
        radius = ndtri((1 + CONFIDENCE) / 2) * error
        return Figure(gains[0], gains[0] - radius, gains[0] + radius)

    def median(self, name: str, group: int | None) -> Figure:
        return self._totals.quantile(name, 0.5, group)

    def tail(self, alpha: float, group: int | None) -> tuple[Figure, np.ndarray]:
        _, room = self._query.tail_range(alpha, -1 if group is None else group)
        var = self._risks.quantile("risk histogram", alpha, group)
        return var, room * self.mean(f"excess {alpha}", group)

    def risk_shares(self) -> np.ndarray:
        counts = self._risks.tail_counts("risk histogram", None)[0]
        return -np.diff(counts) / max(counts[0], 1)

    def spread(self) -> tuple[Figure, Figure]:
        """Noise hides items that few lists show. Their places are packed tight, then spread evenly."""
        plan, watched = self._query.audited, self._query.watched
        entries, deviation = self._totals.entries("shown", None)
        counts, deviation = entries * np.sqrt(plan.top), deviation * np.sqrt(plan.top)
        floor = max(0.5, -ndtri(0.01 / len(watched)) * deviation)
        seen = counts[counts > floor]
        items = len(plan.popularity)
        places = self._totals.sum("users", None) * min(plan.top, items)
        hidden, doubt = items - len(seen), 3 * np.hypot(deviation * np.sqrt(len(seen)), places.std())
        least, most = (max(0.0, places[0] - seen.sum() + sign * doubt) for sign in (-1, 1))
        crowded = min(hidden, int(least / (2 * floor)))
        packed = np.concatenate([seen, np.full(crowded, 2 * floor), np.zeros(hidden - crowded)])
        even = np.concatenate([seen, np.full(hidden, most / max(hidden, 1))])
        coverage, widest = float(np.mean(packed > 0)), min(1.0, (len(seen) + most) / items)
        uneven = gini(packed)
        return Figure(coverage, coverage, widest), Figure(uneven, min(gini(even), uneven), 1.0)
