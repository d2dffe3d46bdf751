"""What is popular, over all time and lately. The clock is read from private sums, never from rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from veilrec.models.base import Task
from veilrec.models.blend.content import among_peers, shared_labels
from veilrec.models.blend.queries import (
    ACTIVE_SCALE,
    CLOCK_SCALE,
    FIRST_EDGES,
    LENGTH_SCALE,
    ORDER_SCALE,
    LastTimes,
    Profile,
    RecentCounts,
    Returns,
)
from veilrec.models.spectral.counts import TIGHTEST_CEILING, Counts
from veilrec.privacy.private_sum import PrivateSum

# The profile's share of the budget is the square of this times the noise for each user, within the limits.
PROFILE_SHARE, PROFILE_SHARE_LIMITS = 140, (0.005, 0.015)
# Histories count as ordered if this share of them is.
LEAST_ORDERED = 0.2
# The share of each of the rounds that zoom in on the latest times, and of the one that counts returns.
CLOCK_SHARE, ZOOMS, BUCKETS = 0.004, 2, 16
# A round that needs only a sample asks this many users, or this many for each unit of its noise.
LEAST_SAMPLE, SAMPLE_PER_NOISE = 3000, 400
# Each is the time after which that share of users had their last like. A zoom covers the first two.
_ZOOM_FROM, _ZOOM_TO, _NOW, _RECENT, _AWAY = 0.2, 0.06, 0.1, 0.11, 0.13
# There is a trend to follow if so many users came back for each who stayed.
LEAST_RETURNS = 0.2
# The cap is about what a recent user adds to an item, so that a fake one counts no more.
TREND_SHARE, TREND_HEAD, TREND_CAP = 0.3, 1000, 0.5
# Of so many most popular items, a label is typical if this share has it, at so many times its usual rate.
HITS, TYPICAL_SHARE, TYPICAL_RATIO = 20, 0.25, 10
# Attributes tell what can be a hit if this share of the hits have a typical label.
LEAST_TYPICAL = 0.75
# A trend is asked anew by each job. It gets up to this much more as tastes come to rest on earlier jobs.
LATER_TREND_SHARE = 0.3
# A later job reads the clock if its noise for each user is below this, and needs so many users for a trend.
CLOCK_NOISE, TREND_USERS_PER_NOISE = 0.007, 200

# Observed values and possible true ones, in deviations of the noise.
_SEEN, _ATOMS = np.linspace(-5, 15, 101), np.r_[0, np.geomspace(0.05, 17, 40)]
_SPREAD = np.hypot(1, 0.1 * _ATOMS)
_LIKELIHOOD = np.exp(-0.5 * ((_SEEN[:, None] - _ATOMS) / _SPREAD) ** 2) / _SPREAD + 1e-30
_BANDS, _LEAST_BAND, _CLEAR = 13, 150, 10


def denoised(values: np.ndarray, noise: np.ndarray | float, guess: np.ndarray) -> np.ndarray:
    """Empirical Bayes means of values that cannot be negative, with a prior for each band of `guess`."""
    if not np.any(noise):
        return np.maximum(values, 0).astype(np.float32)
    seen, guess = (values / noise).ravel(), (guess / noise).ravel()
    tails = np.geomspace(0.5, min(_LEAST_BAND / len(seen), 0.5), _BANDS - 1)
    band = np.searchsorted(np.quantile(guess[:: 1 + len(seen) // 50_000 | 1], 1 - tails), guess)
    cell = np.clip(np.rint((seen - _SEEN[0]) / (_SEEN[1] - _SEEN[0])), 0, len(_SEEN) - 1).astype(int)
    tally = np.bincount(band * len(_SEEN) + cell, minlength=_BANDS * len(_SEEN)).reshape(_BANDS, -1) + 1e-9
    prior = np.ones((_BANDS, len(_ATOMS)))
    for _ in range(150):
        prior = prior * (tally / (prior @ _LIKELIHOOD.T) @ _LIKELIHOOD) + 1e-9
    means = (prior * _ATOMS) @ _LIKELIHOOD.T / (prior @ _LIKELIHOOD.T)
    # The last term keeps the order within a cell.
    found = np.where(seen > _CLEAR, seen, means[band, cell] + 1e-3 * (1 + np.tanh(seen / 5)))
    return (noise * found.reshape(values.shape)).astype(np.float32)


def popularity(counts: Counts, labels: csr_array | None) -> np.ndarray:
    """Positive counts, each shrunk towards those of items like it."""
    expected = counts.expected
    if labels is not None and counts.noise:
        peers = among_peers(labels, (expected - expected.mean())[:, None])
        hints = np.column_stack([np.ones(len(expected)), peers, np.log1p(labels.sum(1))])
        expected = denoised(counts.values, counts.noise, hints @ np.linalg.lstsq(hints, counts.values)[0])
    return (np.maximum(expected, counts.vote / 2) + 1e-3 * expected).astype(np.float32)


def sample(sums: PrivateSum, share: float) -> float:
    return min(1.0, max(LEAST_SAMPLE, SAMPLE_PER_NOISE * sums.noise_std(share)) / sums.users)


@dataclass(frozen=True)
class Habits:
    """What the first round tells of histories."""

    share: float
    active: float
    """The share of users who have a like."""
    ceiling: float
    """What a typical user adds to each of their items, at a norm of 1."""
    is_ordered: bool
    last_times: np.ndarray | None
    """The share of users in each of the first buckets, if enough of them have a clock."""

    @classmethod
    def ask(cls, sums: PrivateSum) -> Self:
        scarcity = sums.noise_std(1.0) / sums.users
        share = sums.small(float(np.clip((PROFILE_SHARE * scarcity) ** 2, *PROFILE_SHARE_LIMITS)))
        released = sums(Profile(), share, fraction=sample(sums, share))
        (vote, ordered, active), asked = released.parts[0], max(1, released.users)
        doubt = released.noise_std / ACTIVE_SCALE
        # It errs on the high side, since checks on sums take it for a bound.
        users = float(np.clip(active / ACTIVE_SCALE + doubt, 1, asked))
        users = users if users < asked - 2 * doubt else asked
        vote, ordered, noise, tally = (
            own / users for own in (vote, ordered, released.noise_std, released.parts[1])
        )
        # Most buckets are empty, and hold only noise.
        tally = np.where(tally > 4.5 * noise, tally / CLOCK_SCALE, 0)
        return cls(
            share,
            active=users / asked,
            ceiling=float(np.clip(vote / LENGTH_SCALE, TIGHTEST_CEILING, 1)),
            is_ordered=bool(ordered > max(LEAST_ORDERED * ORDER_SCALE, 2 * noise)),
            last_times=tally if tally.sum() > _ZOOM_FROM and noise < 0.02 else None,
        )


@dataclass(frozen=True)
class Clock:
    now: float
    recent: float
    away: float

    @classmethod
    def ask(cls, sums: PrivateSum, tally: np.ndarray, *, had_trend: bool) -> Self | None:
        """None if nobody comes back: each user then lives in their own time, whatever others did later.

        New installs have had no time to come back, so a trend that an earlier job found is not doubted.
        """
        edges, share, fraction = FIRST_EDGES, sums.small(CLOCK_SHARE), sample(sums, CLOCK_SHARE)
        for _ in range(ZOOMS):
            first, last = np.searchsorted(edges, _times(edges, tally, _ZOOM_FROM, _ZOOM_TO))
            finer = np.linspace(edges[max(first - 1, 0)], edges[last], BUCKETS + 1)
            released = sums(LastTimes(finer), share, fraction=fraction)
            found = released.parts[0] / max(1, released.users)
            # Noise can make a zoom miss. Its times would fall together, and any like look like a return.
            if found[-1] < _NOW and found[1:].sum() > _AWAY:
                edges, tally = finer, found
        clock = cls(*_times(edges, tally, _NOW, _RECENT, _AWAY))
        if had_trend:
            return clock
        released = sums(Returns(clock.now - clock.away), share, fraction=fraction)
        stayed, returned = released.parts[0]
        return clock if returned > LEAST_RETURNS * stayed + 1.5 * released.noise_std else None

    def trend(self, task: Task, counts: np.ndarray, cap: float, share: float) -> np.ndarray:
        """For each item, the log of its recent count over what its count of all time predicts."""
        head = np.argsort(-counts, kind="stable")[:TREND_HEAD]
        span = max(self.now - self.away, 1e-9)
        query = RecentCounts(head, self.now, span, min(cap, TREND_CAP) if task.defend else None)
        released = task.sums(query, share)
        lift = np.zeros(len(counts), np.float32)
        if task.defend and released.parts[0][:HITS].sum() < 0:
            # Negative reports have cancelled the trend, and what is left would rank worse than popularity.
            return lift
        found = denoised(released.parts[0], released.noise_std, counts[head])
        expected, floor = counts[head] * found.sum() / counts[head].sum(), 0.1 * (released.noise_std + 1)
        lift[head] = np.log((found + floor) / (expected + floor))
        if task.defend and task.options.item_prior:
            # Clients can also cancel the hits' recent counts, so the others must fall when the hits do.
            most = min(0.0, float(np.quantile(lift[head[:HITS]], 0.25)))
            np.minimum(lift, most, out=lift, where=unlike_hits(counts, shared_labels(task.catalogue)))
        return lift


def unlike_hits(counts: np.ndarray, labels: csr_array | None) -> np.ndarray:
    """A mask of the items that lack the labels of most hits. The top half of the hits are never in it.

    A few clients can forge a whole trend, but neither the hits of all time nor an item's attributes.
    """
    hits, unlike = np.argsort(-counts, kind="stable")[:HITS], np.zeros(len(counts), bool)
    if labels is not None:
        is_typical = labels[hits].mean(0) >= np.maximum(TYPICAL_SHARE, TYPICAL_RATIO * labels.mean(0))
        unlike = labels @ is_typical == 0
        unlike &= 1 - unlike[hits].mean() >= LEAST_TYPICAL
        unlike[hits[: HITS // 2]] = False
    return unlike


def _times(edges: np.ndarray, tally: np.ndarray, *shares: float) -> list[float]:
    """The times after which these shares of the users fall."""
    later = np.maximum.accumulate(np.cumsum(tally[:0:-1]))
    return np.interp(shares, later, edges[::-1]).tolist()
