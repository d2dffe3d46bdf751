"""What a trainer declares, once. Plans, a deployment's sizes and a device's checks all follow from it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from veilrec.errors import require_extra
from veilrec.models.base import Task, Trained
from veilrec.models.options import ModelOptions
from veilrec.privacy.contribution import Contribution, Shape
from veilrec.privacy.query import Query, SiloTraining
from veilrec.privacy.users import Users

# What a trainer may reach if neither it nor its user says otherwise.
USUAL_HEAD, USUAL_RANK, USUAL_ROUNDS = 1500, 128, 4

Sizes = tuple[int, int]
"""A model's head and rank."""


@dataclass(frozen=True)
class Limits:
    """The most that a run can reach. Devices refuse more, and a deployment's messages are sized for it."""

    head: int
    rank: int
    entries: int
    """In one report, unless one for each item is more."""
    weights: int
    """The numbers in a model, beside a few for each item."""
    fits: int = 1
    """The earlier models that one vote can hold."""


def most_sizes(options: ModelOptions, items: int) -> Sizes:
    return min(options.head or USUAL_HEAD, items), options.rank or USUAL_RANK


def usual_limits(options: ModelOptions, items: int) -> Limits:
    """Room for a table of the head by the head, or by the rank twice."""
    head, rank = most_sizes(options, items)
    table = head * max(head, 2 * rank)
    return Limits(head, rank, entries=table, weights=table)


@dataclass(frozen=True)
class Trainer:
    train: Callable[[Task], Trained]
    queries: Callable[[ModelOptions, bool], Collection[str]]
    """The wire names of what it sends, given its options and whether silos add the noise.

    They include `Vote`, with which every job after a federation's first ends.
    """
    limits: Callable[[ModelOptions, int], Limits] = usual_limits
    """Given its options and the number of items."""
    rounds: Callable[[ModelOptions, bool], int] = lambda options, _: options.rounds or USUAL_ROUNDS
    """The most rounds of its main loop, given its options and whether the run is private."""
    schedule: Callable[[Task], Sizes | None] | None = None
    """Asks for the rounds that `train` would, but fits nothing. It gives None if only popularity is learned.

    Without it, a plan runs `train` itself on made-up users.
    """
    models: tuple[str, ...] = ()
    """The kinds that it publishes, beside the one that it was asked for."""
    extra: str | None = None
    """The optional install that the server and the devices need."""

    def require_installed(self, options: ModelOptions) -> None:
        if self.extra:
            require_extra(self.extra, f"training {options.model} with {options.trainer or 'gradient steps'}")


@dataclass(frozen=True, eq=False)
class Outline(Query):
    """In a schedule, stands for a query whose arrays are not worth making. Its sum holds nothing."""

    title: str
    form: Shape
    broadcast_bytes: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.title

    @property
    def shape(self) -> Shape:
        return self.form

    def contribute(self, users: Users) -> Contribution:
        raise NotImplementedError

    def expected(self, chances: np.ndarray, length: float) -> np.ndarray:
        return np.zeros(self.form.size)

    def encode(self) -> bytes:
        return bytes(self.broadcast_bytes)


@dataclass(frozen=True, eq=False)
class SiloOutline(Outline, SiloTraining):
    def train(self, *_: object) -> Contribution:
        raise NotImplementedError


def factor_bytes(sizes: Sizes, items: int = 0) -> int:
    """Of two float32 matrices, a bias and the head's places, and the popularity of `items`."""
    head, rank = sizes
    return 4 * (head * (2 * rank + 3) + items)
