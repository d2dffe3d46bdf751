"""Who reported in which round, and how a job shares out devices that it will see only a few times.

Who takes part is public, and a round says nothing of a client who is not in it. So a client's epsilon is that
of its own rounds (docs/reference/privacy.md).
"""

import base64
import functools
import zlib
from collections.abc import Collection, Sequence

import numpy as np

from veilrec.errors import RefusedError

# Shares that add up to 1 may pass it through rounding. The noise has a far larger margin.
_ROUNDING, _NOTHING = 1e-9, 1e-6
# Devices are held back for this many votes at the end, however small their shares.
_LAST_ROUNDS = 3
# A job that could not fill this many rounds would stop part of the way, with its devices' budgets spent.
_SHORTEST_JOB = 6


def pack(clients: Collection[int] | np.ndarray) -> str:
    """A set of clients as short text: the gaps between their numbers, compressed."""
    gaps = np.diff(np.unique(np.fromiter(clients, np.int64, len(clients))), prepend=0)
    return base64.b64encode(zlib.compress(gaps.astype("<i8").tobytes())).decode()


@functools.lru_cache(maxsize=256)
def unpack(text: str) -> np.ndarray:
    clients = np.cumsum(np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8"))
    clients.flags.writeable = False
    return clients


def totals(cohorts: Sequence[str | None], values: Sequence[float], clients: np.ndarray) -> np.ndarray:
    """For each of `clients`, the sum of the values of the cohorts that it is in. None holds everyone."""
    total = np.zeros(len(clients))
    for cohort, value in zip(cohorts, values, strict=True):
        total[slice(None) if cohort is None else np.isin(clients, unpack(cohort))] += value
    return total


class Visits:
    """Turns a share of a job's budget into some devices, each of which spends a part of its own.

    It only plans. The ledgers check what each client has really been charged.
    """

    def __init__(self, most: int, clients: int, expected: int, least: int) -> None:
        """Of `clients`, `expected` come at all. A round needs `least`, and asks twice as many if it can."""
        if expected * most < (needed := _SHORTEST_JOB * least):
            raise RefusedError(
                f"a job needs {needed:,} reports, more than {expected:,} devices give with --visits {most}"
            )
        self.most, self._expected, self._least = most, expected, least
        self._spent, self._seen = np.zeros(clients), np.zeros(clients, np.int32)
        self._unplanned = 1.0

    def usual(self, share: float) -> tuple[float, int]:
        """What each device would spend on a round of `share`, and how many would be asked."""
        each = max(share, 1 / self.most)
        return each, min(self._expected, max(2 * self._least, round(self._expected * share / each)))

    def take(self, share: float, public: np.random.Generator) -> tuple[float, np.ndarray]:
        """What each device spends, and who is asked: `usual`, as far as the devices' budgets allow."""
        each, size = self.usual(share)
        self._unplanned -= share
        left = np.where(self._seen < self.most, 1 - self._spent, 0)
        # A sum's signal grows with its devices, and with the root of what each spends.
        levels, counts = np.unique(-np.minimum(left, each), return_counts=True)
        each = -float(levels[np.argmax(np.minimum(counts.cumsum(), size) ** 2.0 * -levels)])
        able = public.permutation(np.flatnonzero(left >= max(each - _ROUNDING, _NOTHING)))
        if len(able) < self._least:
            raise RefusedError("too few devices have a visit left; raise --visits, or ask for fewer --rounds")
        able = able[np.argsort(self._spent[able], kind="stable")]
        if self._unplanned > _NOTHING:
            # Later rounds must find their shares, though a last visit strands what a device has left.
            lost = np.where(self._seen[able] == self.most - 1, left[able], each).cumsum()
            spare = left.sum() - max(self._unplanned * self._expected, _LAST_ROUNDS * self._least)
            size = min(size, max(self._least, int(np.searchsorted(lost, spare + each / 2))))
        asked = np.sort(able[:size])
        self._spent[asked] += each
        self._seen[asked] += 1
        return each, asked
