"""Sizes and budget shares, as formulas in public and privately released values."""

import math
from dataclasses import dataclass

import numpy as np

from veilrec.errors import SettingsError
from veilrec.models.options import ModelOptions
from veilrec.models.spectral.counts import TIGHTEST_CEILING, Counts
from veilrec.privacy.contribution import MAX_ENTRIES

LARGEST_HEAD = math.isqrt(2 * MAX_ENTRIES)
# A report of pairs grows with the square of the head, so these bound what a client sends in a whole run.
ONE_ROUND_HEAD, MANY_ROUNDS_HEAD = 1500, 640
LARGEST_RANK = 128
CS, HC, KD, K0, THR, SS, HF, MINH, CAP, RR, LOW = 150, 1.6, 20, 3, 4, 0.25, 0.65, 16, 2.0, 4, 1500


@dataclass(frozen=True)
class Plan:
    """Round `r` asks for pairs among the `heads[r]` most popular items, with `shares[r]` of the budget."""

    heads: tuple[int, ...]
    shares: tuple[float, ...]
    rank: int
    cap: float
    active_share: float
    """The estimated share of users who have an item of the head."""


def check_options(options: ModelOptions, items: int) -> None:
    if min(options.head or 0, items) > LARGEST_HEAD:
        raise SettingsError(
            f"the spectral trainer takes a head of at most {LARGEST_HEAD:,} items (see --head)"
        )


def count_share(users: int, noise: float) -> float:
    """The budget for counts, given the noise of a sum that took all of it. Thin data needs more."""
    return float(np.clip(CS * noise / users, 0.02, 0.25))


def fitting_ceiling(counts: Counts) -> float:
    """The lowest ceiling on a count's entries that leaves a typical history whole."""
    return max(TIGHTEST_CEILING, counts.history_length**-0.5)


def plan_pairs(counts: Counts, noise: float, budget: float, options: ModelOptions) -> Plan | None:
    """How to spend `budget`, at which one sum of terms has `noise`. None if popularity is the better use."""
    expected = np.sort(counts.expected)[::-1]
    learnable = int(np.sum(expected >= max(THR * noise, 2 * counts.vote)))
    # Noise has eigenvalues near noise * sqrt(head), and a taste that matters has about users / head.
    affordable = (HC * math.sqrt(2) * counts.users / noise) ** (2 / 3) if noise else math.inf
    rounds = options.rounds
    if rounds is None:
        rounds = 1 if affordable >= LOW else RR
    head = int(min(affordable, learnable, ONE_ROUND_HEAD if rounds == 1 else MANY_ROUNDS_HEAD))
    too_thin = head < min(MINH, len(expected) // 2) and not (options.head or options.rank or options.rounds)
    head = min(options.head or max(head, MINH), len(expected))
    if too_thin or rounds == 0 or head < 2:
        return None

    rank = options.rank or min(K0 + int(min(affordable / KD, LARGEST_RANK)), LARGEST_RANK, head // 3 + 1)
    rank = min(rank, head)
    length = max(expected[:head].sum() / counts.vote / counts.users, 0.01)
    heads: tuple[int, ...] = (head,)
    shares: tuple[float, ...] = (budget,)
    if rounds > 1:
        heads = (max(2, rank, int(HF * head)), *[head] * (rounds - 1))
        shares = (budget / rounds,) * rounds
    return Plan(heads, shares, rank, float(np.clip(CAP / math.sqrt(length), 0.25, 1)), length / (1 + length))
