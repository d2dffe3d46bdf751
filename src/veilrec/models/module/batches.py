"""Histories as the tensors that a module is given."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from veilrec.data.dataset import binary_matrix
from veilrec.jit import kernel
from veilrec.privacy.users import Users

LENGTHS = np.array([8, 16, *(own << power for power in range(9) for own in (32, 48))])
"""What a history is padded to. More lengths would waste less, but make the batches small."""


class Batch(NamedTuple):
    """One row a user, with their latest like last and padding first. Items count from 1, and 0 is padding."""

    items: Tensor
    """int64, users x length. Likes of equal or unknown time are in random order."""
    mask: Tensor
    """True where `items` is not padding."""
    times: Tensor
    """float64, in the data's own unit, and 0 where unknown."""
    ratings: Tensor
    """float32, and 0 where unknown."""
    negatives: Tensor
    """int64, users x length x `--train-negatives`: for each like, random items not liked."""

    def take(self, users: slice | np.ndarray) -> "Batch":
        return Batch(*(field[users] for field in self))


def likes_any(users: Users, head: np.ndarray) -> np.ndarray:
    return np.diff(users.histories[:, head].indptr) > 0


def batches(
    users: Users, head: np.ndarray, longest: int, negatives: int
) -> Iterator[tuple[np.ndarray, Batch]]:
    """The users who like an item of `head`, in groups of one length, with their rows in `users`.

    A user's length follows from their own history. Padding to a batch's longest would let one user change
    what a module computes for the others.

    A device's time must not show whether it `likes_any`. If it does not, it gets a made-up user's batch,
    whose result the caller drops.
    """
    if len(users) == 1 and len(head) and not likes_any(users, head)[0]:
        users = Users.of(binary_matrix(head[:1], np.ones(1, int), users.histories.shape[1]))
    histories = users.histories
    numbers = np.zeros(histories.shape[1], np.int64)
    numbers[head] = np.arange(1, len(head) + 1)
    items, starts = numbers[histories.indices], histories.indptr.astype(np.int64)
    counts = np.diff(np.append(0, np.cumsum(items > 0))[starts])
    lengths = LENGTHS[np.searchsorted(LENGTHS, counts.clip(max=longest))].clip(max=longest)
    moments, ties = users.moments, users.uniform_per_item()
    ratings = np.zeros(len(items)) if users.ratings is None else users.ratings.data
    # Each ends with the padding's value.
    columns = [np.append(np.where(np.isfinite(own), own, 0), 0) for own in (items, moments, ratings)]
    for length in np.unique(lengths[counts > 0]):
        who = np.flatnonzero((lengths == length) & (counts > 0))
        draws = replace(users, seeds=users.seeds[who]).uniform(length * negatives)
        entries, others = np.full((len(who), length), -1), np.zeros((len(who), length, negatives), np.int64)
        _fill(who, starts, items, moments, ties, draws.reshape(others.shape), len(head), entries, others)
        liked, times, rated = (torch.from_numpy(own[entries]) for own in columns)
        yield who, Batch(liked, liked > 0, times, rated.float(), torch.from_numpy(others))


@kernel
def _fill(
    who: np.ndarray,
    starts: np.ndarray,
    items: np.ndarray,
    moments: np.ndarray,
    ties: np.ndarray,
    draws: np.ndarray,
    head: int,
    entries: np.ndarray,
    negatives: np.ndarray,
) -> None:
    """Each user's latest `entries` of the history, in order, and for each of them its `negatives`."""
    liked = np.zeros(head + 1, np.bool_)
    for row, user in enumerate(who):
        own = starts[user] + np.flatnonzero(items[starts[user] : starts[user + 1]])
        for last, tie in enumerate(ties[own]):
            other = int(tie * (last + 1))
            own[last], own[other] = own[other], own[last]
        own = own[np.argsort(moments[own], kind="mergesort")]
        liked[items[own]] = True
        for back in range(1, min(len(own), entries.shape[1]) + 1):
            entries[row, -back] = own[-back]
            for at, draw in enumerate(draws[row, -back]):
                item = int(draw * head)
                # The digits that one try leaves are the next one's draw.
                draw, tries = draw * head - item, 0
                while liked[item + 1] and tries < head:
                    item = (item + 1) % head if tries > 1 else int(draw * head)
                    draw, tries = draw * head % 1, tries + 1
                negatives[row, -back, at] = item + 1
        liked[items[own]] = False


def rows_used(batch: Batch, items: int) -> Tensor:
    """Each user's distinct items and negatives, ascending from the padding, and then `items` as a filler."""
    used = torch.cat([batch.items, batch.negatives.flatten(1)], 1).numpy()
    rows = np.full((len(used), min(used.shape[1] + 1, items)), items)
    _distinct(np.sort(used.astype(np.int32)), rows)
    return torch.from_numpy(rows)


@kernel
def _distinct(ascending: np.ndarray, rows: np.ndarray) -> None:
    for user in range(len(rows)):
        rows[user, 0] = last = 0
        for item in ascending[user]:
            last += item != rows[user, last]
            rows[user, last] = item
