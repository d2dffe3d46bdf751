"""Defences that need to see each update, and so work under `plain` only."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from veilrec.errors import SettingsError
from veilrec.flower.strategies import krum_choice, trim_mean
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.reports import Report
from veilrec.privacy.rounds import Round
from veilrec.server.aggregation import Aggregation
from veilrec.server.shilling import shilling_profiles
from veilrec.server.tallies import PlainTally

_MOST_KEPT_ENTRIES = 1 << 28


class KeepingTally(PlainTally):
    """Keeps every update, so its memory grows with the cohort."""

    def __init__(self, round_: Round) -> None:
        if round_.cohort * round_.shape.size > _MOST_KEPT_ENTRIES:
            raise SettingsError(
                f"this defence must hold all {round_.cohort:,} updates of {round_.shape.size:,} entries, "
                f"which is past the limit of {_MOST_KEPT_ENTRIES:,} in all; use --silos or a smaller --head"
            )
        super().__init__(round_)
        self.updates: dict[int, np.ndarray] = {}

    def add_factors(self, clients: Sequence[int], clipped: Clipped) -> None:
        super().add_factors(clients, clipped)
        clipped, buffer = clipped.dense(), np.zeros(self.round.shape.size, np.int64)
        for row, client in enumerate(clients):
            if client in self.accepted:
                self.updates[client] = clipped.vector(row, buffer).astype(np.float32)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.updates |= other.updates

    def table(self) -> tuple[list[int], np.ndarray]:
        clients = sorted(self.updates)
        return clients, np.array([self.updates.pop(client) for client in clients])

    def _add(self, report: Report) -> None:
        super()._add(report)
        self.updates[report.client] = np.frombuffer(report.body, "<i8").astype(np.float32)


@dataclass
class Robust(Aggregation[KeepingTally]):
    """A robust mean of the clients' updates per user, times the number of users.

    `tolerated` is the share of clients assumed dishonest. `sizes` holds the users of each client by id,
    and a client who joined later counts as an average one.
    """

    rule: str
    tolerated: float
    sizes: np.ndarray

    def open(self, round_: Round) -> KeepingTally:
        return KeepingTally(round_)

    def release(self, tally: KeepingTally) -> np.ndarray:
        clients, updates = tally.table()
        usual, known = round(self.sizes.mean()), len(self.sizes)
        sizes = np.array([self.sizes[client] if client < known else usual for client in clients], np.float32)
        updates /= sizes[:, None]
        return np.rint(self._mean(updates).astype(float) * sizes.sum()).astype(np.int64)

    def _mean(self, updates: np.ndarray) -> np.ndarray:
        count = len(updates)
        dishonest = min(math.ceil(self.tolerated * count), (count - 1) // 2)
        if self.rule == "median":
            return np.median(updates, axis=0)
        if self.rule == "trimmed-mean":
            # Flower rounds the number to cut down.
            return trim_mean(updates, (dishonest + 0.5) / count)
        kept = 1 if self.rule == "krum" else count - dishonest
        return updates[krum_choice(updates, dishonest, kept)].mean(0)


class ScreenedTally(PlainTally):
    def __init__(self, round_: Round, barred: frozenset[int]) -> None:
        super().__init__(round_)
        self._barred = barred

    def _add_all(self, reports: list[Report]) -> None:
        super()._add_all([report for report in reports if report.client not in self._barred])


@dataclass
class Detector(Aggregation[PlainTally]):
    """Reads each profile off the first round, the item counts, and bars those that look like shilling."""

    barred: frozenset[int] = frozenset()

    def open(self, round_: Round) -> PlainTally:
        return ScreenedTally(round_, self.barred) if round_.index else KeepingTally(round_)

    def release(self, tally: PlainTally) -> np.ndarray:
        if not isinstance(tally, KeepingTally):
            return np.asarray(tally.total)
        clients, updates = tally.table()
        fake = shilling_profiles(updates != 0)
        self.barred = frozenset(np.compress(fake, clients).tolist())
        return tally.total - updates[fake].astype(np.int64).sum(0)
