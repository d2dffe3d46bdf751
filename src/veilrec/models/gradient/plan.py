"""Rounds, budget shares and step sizes, from public values alone."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from veilrec.models.base import Task

START = {"spectral": 0.85, "random": 0.1}
ROUNDS = {"spectral": 8, "random": 40}
OPEN_ROUNDS = {"spectral": 30, "random": 150}
NOISE = {"spectral": 0.04, "random": 0.4}
LARGEST = {"spectral": 6.0, "random": 30.0}
BATCH = 600
CHECKS, CHECK_SHARE = 2, 0.005


@dataclass(frozen=True)
class Plan:
    start: str
    rounds: int
    fraction: float
    checks: tuple[int, ...]
    start_share: float
    gradient_share: float

    @classmethod
    def of(cls, task: Task) -> Self:
        options, sums = task.options, task.sums
        start = options.start
        rounds = options.rounds
        if rounds is None:
            rounds = (ROUNDS if sums.is_private else OPEN_ROUNDS)[start]
        fraction = 1.0 if sums.is_private or sums.protocol.silos else min(1.0, BATCH / sums.users)
        checks = (
            tuple(sorted({math.ceil(rounds * k / CHECKS) for k in range(1, CHECKS + 1)}))
            if task.defend and rounds
            else ()
        )
        share = START[start] if rounds else 1.0
        return cls(start, rounds, fraction, checks, share, 1 - share - CHECK_SHARE * len(checks))

    def step_size(self, noise):
        return min(
            LARGEST[self.start], NOISE[self.start] / (noise * math.sqrt(self.rounds)) if noise else math.inf
        )


def random_sizes(task, items):
    sums = task.sums
    reach = sums.users / max(sums.noise_std(1.0), 1e-9)
    head = min(task.options.head or int(np.clip(reach / 10, 32, 1000)), items)
    return head, task.options.rank or int(np.clip(head // 24, 2, 64))
