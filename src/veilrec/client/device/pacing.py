"""Keeps a history out of the time that a reply takes."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import binary_matrix
from veilrec.privacy.users import Users

# A user is allowed this many times the slowest stand-in, and a batch this share of the jitter besides.
_MARGIN, _SLACK = 3, 0.25


def allowance(work: Callable[[Users], object], items: int, users: int, jitter: float) -> float:
    """Seconds for `work` on each of `users` histories, from trying it on public ones.

    That also loads and compiles whatever a real history could be the first to need.
    """
    stand_ins = np.arange(0), np.arange(0, items, 2), np.arange(items)
    histories = [_stand_in(own, items) for own in stand_ins]
    slowest = max(min(_seconds(work, history) for _ in range(2)) for history in histories)
    return _MARGIN * slowest * users + _SLACK * jitter


@contextmanager
def lasting(seconds: float, on_overrun: Callable[[float], object]) -> Iterator[None]:
    """The block takes `seconds`, however soon its work ends. `on_overrun` gets any seconds beyond."""
    deadline = time.monotonic() + seconds
    try:
        yield
    finally:
        if (left := deadline - time.monotonic()) > 0:
            time.sleep(left)
        else:
            on_overrun(-left)


def dither(jitter: float) -> None:
    """Hides what is left: two times that differ by d can be told apart with an advantage of d / jitter."""
    time.sleep(random.SystemRandom().uniform(0, jitter))


def _stand_in(own: np.ndarray, items: int) -> Users:
    """With all that a stored user has: times, and every other item seen."""
    likes, seen = (binary_matrix(row, np.array([len(row)]), items) for row in (own, np.arange(1, items, 2)))
    times = csr_array((own.astype(float), likes.indices, likes.indptr), likes.shape)
    return replace(Users.of(likes), unliked=seen, times=times)


def _seconds(work: Callable[[Users], object], users: Users) -> float:
    started = time.monotonic()
    with suppress(Exception):
        work(users)
    return time.monotonic() - started
