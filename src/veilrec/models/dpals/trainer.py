"""Counts choose the head. Then, in each round, devices solve for their users and the server for the items."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from veilrec.errors import SettingsError
from veilrec.models.base import Popularity, Task, Trained
from veilrec.models.dpals.model import LARGEST_FACTOR, AlsModel
from veilrec.models.dpals.queries import AlsStep, step_shape
from veilrec.models.options import ModelOptions
from veilrec.models.spectral.counts import Counts, ItemCounts
from veilrec.models.trainer import Limits, Outline, Sizes, Trainer
from veilrec.models.validation import Vote
from veilrec.privacy.contribution import BLOCKS, MAX_ENTRIES

# Settings tuned for so many users, at these numbers of users for each unit of a whole budget's noise.
# A run takes what lies between them on a logarithmic scale. Beyond the ends it takes the nearest.
TUNED_USERS, SIGNALS = 6000, (400, 1600, 5600, 10_000, 40_000)
TUNED = {
    "head": (120, 294, 592, 843, 1500),
    "rank": (4, 12, 27, 36, 48),
    "rounds": (2, 3, 3, 4, 6),
    "count_share": (0.2, 0.12, 0.05, 0.03, 0.01),
    "overall": (0.026, 0.026, 0.012, 0.013, 0.013),
    "by_item": (0.013, 0.013, 0.053, 0.061, 0.1),
    "start": (0.066, 0.066, 0.03, 0.026, 0.026),
    "reach": (0.016, 0.016, 0.057, 0.055, 0.055),
    "history_norm": (2.07, 2.07, 3.26, 3.58, 3.58),
    "unobserved": (11.6, 11.6, 3.0, 3.7, 3.7),
    "penalty": (5.8, 5.8, 6.65, 6.7, 6.7),
    "user_power": (0.55, 0.55, 0.2, 0.33, 0.33),
    "item_power": (0.04, 0.04, 0.23, 0.26, 0.26),
}


@dataclass(frozen=True)
class Plan:
    head: int
    rank: int
    rounds: int
    count_share: float
    overall: float
    by_item: float
    start: float
    """The deviation of the first factors."""
    reach: float
    history_norm: float
    unobserved: float
    penalty: float
    user_power: float
    item_power: float
    """An item's penalty grows as its count to this power."""

    @classmethod
    def of(cls, task: Task) -> Self:
        signal = math.log(task.sums.users / max(task.sums.noise_std(1.0), 1e-9))
        tuned = {
            name: math.exp(np.interp(signal, np.log(SIGNALS), np.log(own))) for name, own in TUNED.items()
        }
        usual = [round(tuned.pop(name)) for name in ("head", "rank", "rounds")]
        head, rank, rounds = _sizes(task.options, len(task.catalogue), *usual)
        return cls(head, rank, rounds, **tuned | ({} if rounds else {"count_share": 1.0}))

    @property
    def step_share(self) -> float:
        return (1 - self.count_share) / self.rounds


def train(task: Task) -> Trained:
    plan = Plan.of(task)
    counts = Counts.ask(task, plan.count_share, 1.0)
    if not plan.rounds:
        return Trained(Popularity.of(counts.expected), {"rounds": 0})
    head, popularity = counts.order[: plan.head], counts.expected.astype(np.float32)
    start = task.rng.normal(0, plan.start, (plan.head, plan.rank)).astype(np.float32)
    model = AlsModel(popularity, head, start, plan.unobserved, plan.penalty, plan.user_power)
    sizes = counts.at_least_a_vote(head)
    penalties = plan.penalty * sizes**plan.item_power / np.average(sizes**plan.item_power, weights=sizes)
    for _ in range(plan.rounds):
        step = AlsStep(model.state(), plan.reach, plan.overall, plan.by_item)
        released = task.sums(step, plan.step_share)
        overall, by_item, linear = step.sums(released.parts)
        scale = plan.reach * TUNED_USERS / max(1, released.users)
        left = scale * plan.reach * (plan.history_norm * by_item + plan.unobserved * overall)
        left += penalties[:, None, None] * np.eye(plan.rank)
        factors = np.linalg.solve(left, scale * plan.history_norm * linear[..., None])[..., 0]
        model = replace(model, factors=factors.clip(-LARGEST_FACTOR, LARGEST_FACTOR).astype(np.float32))
    return Trained(model, {"head": plan.head, "rank": plan.rank, "rounds": plan.rounds})


def schedule(task: Task) -> Sizes | None:
    plan = Plan.of(task)
    Counts.ask(task, plan.count_share, 1.0)
    model = 4 * (plan.head * (plan.rank + 2) + len(task.catalogue))
    for _ in range(plan.rounds):
        task.sums(Outline(AlsStep.name, step_shape(plan.head, plan.rank), model), plan.step_share)
    return (plan.head, plan.rank) if plan.rounds else None


def _sizes(
    options: ModelOptions, items: int, head: float, rank: float, rounds: float
) -> tuple[int, int, int]:
    """Those that the options give, or else these."""
    head, rank = min(int(options.head or head), items), int(options.rank or rank)
    if _entries(head, rank) > MAX_ENTRIES:
        raise SettingsError(
            f"a report of dpals on {head:,} items at rank {rank} is too large; lower --head or --rank"
        )
    return head, rank, int(rounds) if options.rounds is None else options.rounds


def _entries(head: int, rank: int) -> int:
    return (head + 1) * rank * (rank + 3) // 2 + BLOCKS


def _most(options: ModelOptions, items: int) -> tuple[int, int, int]:
    return _sizes(options, items, *(TUNED[name][-1] for name in ("head", "rank", "rounds")))


def limits(options: ModelOptions, items: int) -> Limits:
    head, rank, _ = _most(options, items)
    return Limits(head, rank, entries=_entries(head, rank), weights=head * (rank + 2))


TRAINER = Trainer(
    train,
    queries=lambda *_: [query.wire_name for query in (ItemCounts, AlsStep, Vote)],
    limits=limits,
    rounds=lambda options, _: _most(options, 1)[2],
    schedule=schedule,
    models=(AlsModel.kind,),
)
