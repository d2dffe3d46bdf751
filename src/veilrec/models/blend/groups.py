"""Tastes on a wide head. Pairs among a few items start groups of users, which private EM carries further.

A user reports their history times their own group, so a report grows with the head and not with its square.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import scipy
from scipy import sparse
from scipy.sparse import csr_array

from veilrec.models.base import Task
from veilrec.models.blend.content import among_peers
from veilrec.models.blend.counting import denoised
from veilrec.models.blend.queries import GroupItems, NearPairs, unit
from veilrec.models.blend.signals import Part, Signal
from veilrec.models.spectral.checks import is_possible
from veilrec.models.spectral.counts import Counts
from veilrec.models.spectral.memory import is_major, recalled
from veilrec.models.spectral.plan import LARGEST_HEAD, TIGHTEST_CAP, is_forced
from veilrec.privacy.private_sum import NoisySum

# The round of pairs: its items, and its part of the budget. With no noise, it has all that a report holds.
PAIR_HEAD, PAIR_SHARE = 250, 0.3
# An eigenvalue is a taste at this many times the noise times the root of the head.
CLEAR_EIGENVALUE = 2.15
# An item keeps a fifth of the others as neighbours, and at most so many.
MOST_NEIGHBOURS = 100
# Groups start from the pairs among this many items.
STARTING_ITEMS = 600
# So many groups for each clear eigenvalue, within the limits. Few mean a faint signal.
GROUPS_PER_TASTE, GROUP_LIMITS, FEW_GROUPS = 8, (16, 64), 24
# That takes more rounds to draw out, in which users join groups less sharply. See `GroupItems`.
ROUNDS, MOST_ROUNDS, SHARPNESS, FAINT_SHARPNESS = 3, 5, 3.0, 1.5
# The entries of a round of groups. The last has twice as many, or up to `ENTRIES` for all learnable items.
ROUND_ENTRIES, ENTRIES, WIDEST = 54_000, 330_000, 12_000
# With no noise: the tastes to start from, the groups, the users for each, and the widths.
EXACT_TASTES, EXACT_GROUPS, USERS_PER_GROUP, EXACT_WIDTHS = 12, 128, 40, (6000, 24_000)
# An item can be learned if its count is this many times the noise.
LEARNABLE = 5
# What a round keeps of those before it.
MEMORY = 0.4
# An item is never less likely in a group than this share of what its popularity says.
LEAST_LIFT = 0.03
_RIDGE, _LEAST_NOISE, _MEASURE = 0.1, 1e-3, 500
# An item's row of the table, over what its count explains: the most that it keeps, and what is suspect.
ALLOWED_RATIO, SUSPECT_RATIO = 1.3, 3.0


@dataclass(frozen=True)
class GroupPlan:
    groups: int
    widths: list[int]
    shares: list[float]

    @classmethod
    def of(cls, task: Task, budget: float, counts: np.ndarray, tastes: int) -> Self:
        """For `budget`, of which the pairs have had their part and shown so many `tastes`."""
        sums, options = task.sums, task.options
        wanted = min(options.head or max(1, min(learnable(task, budget, counts), WIDEST)), len(counts))
        if sums.is_private:
            groups = max(2, min(int(np.clip(GROUPS_PER_TASTE * tastes, *GROUP_LIMITS)), ENTRIES // wanted))
        else:
            groups = min(EXACT_GROUPS, sums.users // USERS_PER_GROUP + 2)
        groups = max(2, options.rank or groups)
        # Pairs that show the most tastes start the groups so well that a round can be spared.
        rounds = ROUNDS - (groups == GROUP_LIMITS[1]) if groups > FEW_GROUPS else MOST_ROUNDS
        rounds = min(rounds, (sums.visits or MOST_ROUNDS) + 1)
        parts = [1] * ((options.rounds or rounds) - 1) + [2]
        if sums.is_private:
            widths = [ROUND_ENTRIES * part // groups for part in parts]
        else:
            widths = [EXACT_WIDTHS[part - 1] for part in parts]
        last = min(options.head or max(widths[-1], wanted), len(counts))
        shares = [budget * (1 - PAIR_SHARE) * part / sum(parts) for part in parts]
        return cls(groups, [*(min(width, last) for width in widths[:-1]), last], shares)


def learnable(task: Task, budget: float, counts: np.ndarray) -> int:
    return int(np.sum(counts > LEARNABLE * max(task.sums.noise_std(budget / 2), 2)))


def pair_head(task: Task, counts: Counts) -> int:
    size = (
        PAIR_HEAD
        if task.sums.is_private
        else min(LARGEST_HEAD, max(2, int(np.count_nonzero(counts.values > 0))))
    )
    return int(min(size, task.options.head or size, len(counts.values)))


@dataclass
class Groups:
    """`expected` holds positive counts, and is improved by the rounds. `hiding` is as in `NearPairs`."""

    task: Task
    counts: Counts
    expected: np.ndarray
    labels: csr_array | None
    hiding: float
    signals: list[Signal] = field(default_factory=list)
    choices: dict[str, int] = field(default_factory=dict)
    suspects: list[int] = field(default_factory=list)
    rollbacks: list[int] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)

    def learn(self, budget: float) -> float:
        """The budget that is left, which is most of it if the pairs show no taste."""
        task, order = self.task, np.argsort(-self.expected, kind="stable")
        if (earlier := recalled(task, "groups")) and not is_major(task):
            self._go_on(earlier, budget, order)
            return 0.0
        head = order[: pair_head(task, self.counts)]
        released = task.sums(NearPairs(head, self.cap(head), self.hiding), PAIR_SHARE * budget)
        noisy, noise = released.parts[0].astype(np.float32), released.noise_std
        if task.defend and len(head) <= STARTING_ITEMS and not is_possible(released, self.cap(head) or 1):
            self.rollbacks.append(len(task.sums.rounds) - 1)
            return budget * (1 - PAIR_SHARE)
        edge = CLEAR_EIGENVALUE * noise * math.sqrt(len(head))
        tastes = int(np.sum(np.linalg.eigvalsh(noisy) > edge)) if noise else EXACT_TASTES
        if not tastes and not is_forced(task.options):
            return budget * (1 - PAIR_SHARE)
        pairs = denoised(noisy, noise, np.outer(self.expected[head], self.expected[head]))
        np.fill_diagonal(pairs, 0)
        self.signals.append(_neighbours(head, pairs, self.expected[head]))
        plan, known = GroupPlan.of(task, budget, self.expected, tastes), head[:STARTING_ITEMS]
        # Groups beyond those that the pairs show start from one popular item each.
        started, part = min(plan.groups, 12 + 2 * tastes), slice(STARTING_ITEMS)
        anchors = 1.5 * np.eye(len(known), plan.groups - started, dtype=np.float32)
        affinity = np.hstack([_first_groups(pairs[part, part] + noisy[part, part], started), anchors])
        self._rounds(plan, order, known, affinity)
        return 0.0

    def _go_on(self, earlier: dict[str, Any], budget: float, order: np.ndarray) -> None:
        """One more round with an earlier job's groups, on as many items as all the evidence can learn."""
        known, groups = earlier["head"], earlier["values"].shape[1]
        scale = self.expected[known[:_MEASURE]].sum() / earlier["measure"]
        values, noise = scale * earlier["values"], scale * earlier["noise"]
        reach = min(learnable(self.task, budget, self.expected), WIDEST, ENTRIES // groups)
        width = min(self.task.options.head or max(len(known), reach), len(order))
        _, places, rows = np.intersect1d(order[:width], known, return_indices=True)
        total, weight = np.zeros((width, groups), np.float32), np.zeros((width, 1), np.float32)
        weight[places] = noise[rows] ** -2
        total[places] = weight[places] * values[rows]
        self.signals.append(Signal(**earlier["neighbours"]))
        table = self._cleaned(known, values, noise)
        self._rounds(GroupPlan(groups, [width], [budget]), order, known, _lift(table), total, weight)
        if len(self.signals) == 1:
            self._publish(known, table, float(noise.mean()))

    def cap(self, head: np.ndarray) -> float | None:
        """The cap on a block, which leaves a history of a quarter of the mean length on `head` whole."""
        length = self.expected[head].sum() / self.counts.vote / self.counts.users
        return float(np.clip(2 / math.sqrt(length), TIGHTEST_CAP, 1)) if self.task.defend else None

    def _rounds(
        self,
        plan: GroupPlan,
        order: np.ndarray,
        known: np.ndarray,
        affinity: np.ndarray,
        *earlier: np.ndarray,
    ) -> None:
        """Publishes how much each group has of each item. Users choose their groups anew by each table.

        `earlier` is the total and the weight of earlier jobs' rounds.
        """
        sums, table, memory = self.task.sums, None, MEMORY * self.task.sums.is_private
        sharpness = SHARPNESS if plan.groups > FEW_GROUPS else FAINT_SHARPNESS
        total = np.zeros((plan.widths[-1], plan.groups), np.float32)
        weight, variance = np.zeros((2, plan.widths[-1], 1), np.float32)
        if earlier:
            total, weight, variance, memory = earlier[0], earlier[1], earlier[1], 1
        for width, share in zip(plan.widths, plan.shares, strict=True):
            head, counts = order[:width], self.expected[order[:width]]
            released = sums(GroupItems(head, known, affinity, sharpness, self.cap(head), self.hiding), share)
            if self.task.defend and not _is_possible(released):
                self.rollbacks.append(len(sums.rounds) - 1)
                continue
            # Rounds on heads of different widths differ in scale. The counts are their common measure.
            turnout = min(1, released.users / self.counts.users)
            gain = max(released.parts[0][:_MEASURE].sum() / counts[:_MEASURE].sum(), 0.1 * turnout)
            precision = max(released.noise_std, _LEAST_NOISE) ** -2
            total, weight, variance = memory * total, memory * weight, memory**2 * variance
            total[:width] += precision * gain * released.parts[0]
            weight[:width] += precision * gain**2
            variance[:width] += (precision * gain * released.noise_std) ** 2
            values, noise = total[:width] / weight[:width], np.sqrt(variance[:width]) / weight[:width]
            table = self._cleaned(head, values, noise)
            known, affinity = head, _lift(table)
        if table is None:
            return
        kept = {"head": known, "values": values, "noise": np.maximum(noise, _LEAST_NOISE)}
        measure, neighbours = self.expected[known[:_MEASURE]].sum(), self.signals[0].state()
        self.evidence = {"groups": kept | {"measure": measure, "neighbours": neighbours}}
        self._publish(known, table, float(noise[:_MEASURE].mean()))
        self.choices = {"rank": plan.groups, "rounds": len(plan.widths)}

    def _cleaned(self, head: np.ndarray, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The table with less noise. An item's groups are guessed from its count, and then from its peers."""
        counts, sizes = self.expected[head, None], np.maximum(values[:1000].sum(0), 1)
        guess = counts * sizes / sizes.sum()
        table = denoised(values, noise, guess)
        if self.labels is not None and noise.any():
            surplus = table - table.sum(1, keepdims=True) * table.sum(0) / table.sum()
            hint = among_peers(self.labels[head], surplus / counts) * counts
            trust = max(np.sum(hint * (values - guess)) / (np.sum(hint**2) + 1e-9), 0)
            table = denoised(values, noise, guess + trust * hint)
        return (table + 1e-4 * guess).astype(np.float32)

    def _publish(self, head: np.ndarray, table: np.ndarray, noise: float) -> None:
        counts = self.expected[head]
        if self.task.defend:
            mass, doubt = table.sum(1), math.hypot(self.counts.noise, noise)
            explained = counts * np.median(mass[:_MEASURE] / counts[:_MEASURE]) + 2 * doubt
            self.suspects = head[mass > SUSPECT_RATIO * explained].tolist()
            table = table * np.minimum(1, ALLOWED_RATIO * explained / mass)[:, None].astype(np.float32)
        sizes, belongs, tastes = (
            table.sum(0) / table.sum(),
            table / table.sum(1, keepdims=True),
            table / table.sum(0),
        )
        # Ridge regression tells apart groups that share items.
        encoder = belongs @ np.linalg.inv(tastes.T @ belongs + _RIDGE * np.eye(len(sizes)))
        favourites = np.sqrt(tastes) / np.sqrt(tastes).max(0).mean()
        self.signals += [
            Signal.of("group lift", head, 0.75, Part.of(_lift(table), belongs - sizes)),
            Signal.of("group favourites", head, 0.75, Part.of(favourites, encoder)),
        ]
        self.expected = self.expected.copy()
        self.expected[head] = np.sqrt(counts * table.sum(1) * counts.sum() / table.sum())


def _lift(table: np.ndarray) -> np.ndarray:
    """The log of how much likelier each item is in each group than overall."""
    belongs, sizes = table / table.sum(1, keepdims=True), table.sum(0) / table.sum()
    return np.log((1 - LEAST_LIFT) * belongs / sizes + LEAST_LIFT)


def _is_possible(released: NoisySum) -> bool:
    """Honest reports have no negative entry and a norm of at most 1. Bounded forgeries stay well within."""
    table, noise = released.parts[0], released.noise_std * (math.sqrt(released.parts[0].size) + 8)
    is_bounded = np.linalg.norm(table) <= released.users + noise
    return bool(is_bounded and np.linalg.norm(np.minimum(table, 0)) <= released.users / 4 + noise)


def _first_groups(pairs: np.ndarray, count: int) -> np.ndarray:
    """Spherical k-means on the pairs' top eigenvectors, from strong and distant items."""
    size = len(pairs)
    values, vectors = scipy.linalg.eigh(pairs, subset_by_index=(max(0, size - count // 2 - 1), size - 1))
    vectors = vectors * np.sqrt(np.maximum(values - values[0], 0))
    directions, strength = unit(vectors), np.linalg.norm(vectors, axis=1) + 1e-12
    centres, nearest = np.zeros((count, len(values)), np.float32), np.full(size, -1.0)
    for group in range(count):
        centres[group] = directions[np.argmax(strength * (1 - nearest) ** 2)]
        nearest = np.maximum(nearest, directions @ centres[group])
    for _ in range(8):
        centres = unit(np.eye(count)[(vectors @ centres.T).argmax(1)].T @ vectors)
    belongs = unit(np.maximum(directions @ centres.T, 0) ** 8)
    return (belongs * np.sqrt(strength / strength.max())[:, None]).astype(np.float32)


def _neighbours(head: np.ndarray, pairs: np.ndarray, counts: np.ndarray) -> Signal:
    alike, kept = pairs / np.sqrt(counts * counts[:, None]), min(MOST_NEIGHBOURS, len(head) // 5 + 1)
    best = np.argpartition(alike, -kept, axis=1)[:, -kept:]
    values = np.take_along_axis(alike, best, axis=1)
    values /= values.max(1).mean() + 1e-12
    links = csr_array((values.ravel(), best.ravel(), np.arange(len(head) + 1) * kept), alike.shape)
    return Signal.of("neighbours", head, 0.5, Part.of(links.T, sparse.eye_array(len(head))))
