"""Defences that need to see each update, and so work under `plain` only."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.ndimage import median_filter
from scipy.sparse import csr_array
from scipy.sparse.linalg import svds

from veilrec.aggregators.leader import Closed, Leader
from veilrec.aggregators.tallies import PlainTally
from veilrec.errors import SettingsError
from veilrec.flower.strategies import krum_choice, trim_mean
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.rounds import Round
from veilrec.protocol.reports import Report

_TASTES = 10
_PEERS = 101
# Robust deviations from its peers beyond which an item's holders are not an ordinary crowd.
_SUSPECT = 7.0
_LEAST_HOLDERS, _LARGEST_CROWD = 5, 0.2
_MOST_TARGETS = 10


def shilling_profiles(profiles: np.ndarray) -> np.ndarray:
    """A mask of the users, given one boolean row each, who hold an item with a strange crowd of holders.

    Fake profiles are made by one recipe, so they differ from real ones in the same way. One of them proves
    nothing, but their target's holders stand out among the holders of items about as popular.
    """
    fake = np.zeros(len(profiles), bool)
    # One item at a time: fakes also skew the crowds of their fillers, whose holders are mostly real.
    for _ in range(_MOST_TARGETS):
        item = _strangest_item(csr_array(profiles[~fake], dtype=float))
        if item is None:
            break
        fake |= profiles[:, item]
    return fake


def _strangest_item(rows: csr_array) -> int | None:
    holders = rows.sum(0)
    items = np.flatnonzero((holders >= _LEAST_HOLDERS) & (holders <= _LARGEST_CROWD * rows.shape[0]))
    if min(len(items), rows.shape[0]) <= 2 * _TASTES:
        return None
    items = items[np.argsort(holders[items], kind="stable")]
    crowds = (rows.T @ _traits(rows, holders))[items] / holders[items, None]
    gaps = crowds - _among_peers(crowds)
    spread = 1.4826 * _among_peers(np.abs(gaps)) + 1e-3 * crowds.std(0) + 1e-12
    strangeness = np.linalg.norm(gaps / spread, axis=1)
    return int(items[strangeness.argmax()]) if strangeness.max() > _SUSPECT else None


def _traits(rows: csr_array, holders: np.ndarray) -> np.ndarray:
    """Each profile's length, the popularity of its items, and how well common tastes explain it."""
    lengths = np.maximum(rows.sum(1), 1)
    unit = csr_array(rows / np.sqrt(lengths)[:, None])
    _, _, tastes = svds(unit, _TASTES, random_state=0)
    explained = np.square(unit @ tastes.T).sum(1)
    return np.column_stack([np.log(lengths), rows @ np.log1p(holders) / lengths, explained])


def _among_peers(values: np.ndarray) -> np.ndarray:
    return median_filter(values, (_PEERS, 1), mode="mirror")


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
class Robust(Leader[KeepingTally]):
    """A robust mean of the clients' updates per user, times the number of users.

    `tolerated` is the share of clients assumed dishonest. `sizes` holds the users of each client by id,
    and a client who joined later counts as an average one.
    """

    rule: str
    tolerated: float
    sizes: np.ndarray

    def _tally(self, round_: Round, verifiers: Sequence[Any]) -> KeepingTally:
        return KeepingTally(round_)

    def close(self, tally: KeepingTally) -> Closed:
        clients, updates = tally.table()
        usual, known = round(self.sizes.mean()), len(self.sizes)
        sizes = np.array([self.sizes[client] if client < known else usual for client in clients], np.float32)
        updates /= sizes[:, None]
        return {"total": np.rint(self._mean(updates).astype(float) * sizes.sum()).astype(np.int64)}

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
class Detector(Leader[PlainTally]):
    """Reads each profile off the first round named `counts`, and bars those that look like shilling."""

    counts: str
    barred: frozenset[int] | None = None

    def _tally(self, round_: Round, verifiers: Sequence[Any]) -> PlainTally:
        if self.barred is None and round_.release.name == self.counts:
            return KeepingTally(round_)
        return ScreenedTally(round_, self.barred or frozenset())

    def close(self, tally: PlainTally) -> Closed:
        if not isinstance(tally, KeepingTally):
            return {"total": np.asarray(tally.total)}
        clients, updates = tally.table()
        fake = shilling_profiles(updates != 0)
        self.barred = frozenset(np.compress(fake, clients).tolist())
        return {"total": tally.total - updates[fake].astype(np.int64).sum(0)}
