"""Sizes and budget shares, as formulas in public and privately released values."""

import math
from dataclasses import dataclass

import numpy as np

from veilrec.errors import SettingsError
from veilrec.models.options import ModelOptions
from veilrec.models.spectral.counts import Counts
from veilrec.models.trainer import USUAL_HEAD, USUAL_RANK, USUAL_ROUNDS
from veilrec.privacy.contribution import MAX_ENTRIES
from veilrec.privacy.private_sum import PrivateSum

LARGEST_HEAD = math.isqrt(2 * MAX_ENTRIES)
# A report of pairs grows with the square of the head. With these, a client's work in a private run is about
# the same for one round, two or four.
HEADS_BY_ROUNDS, MANY_ROUNDS_HEAD = {1: 1200, 2: 940}, 640
# With no noise. No model has more items with factors, unless it is asked to.
ONE_ROUND_HEAD = USUAL_HEAD
# Pairs among fewer items than this do no better than the counts would with their budget.
SMALLEST_HEAD = 24
# The tenth count, and the top eigenvalue of the pairs, must be this many times their noise.
LEAST_COUNT, LEAST_SIGNAL = 1.7, 3.0
LARGEST_RANK = USUAL_RANK
# Data that could afford such a head gains more from a wide one than from rounds. Ample data needs only one.
TWO_ROUNDS_FROM, AMPLE_FROM = 1500, 3200
# The curved form's Gram matrix takes this many flat factors for each of its own.
RANK_GROWTH = 3
# Where attributes matter, this many items get factors for each that the pairs cover.
EXTENSION = 3
# Every fit revisits all earlier rounds, and more than a few gain nothing.
ROUNDS, MOST_ROUNDS = USUAL_ROUNDS, 16
# The least share of a report's norm that one block may be held to.
TIGHTEST_CAP = 0.25
# The vote's share of the budget. It asks this many users, or this many for each unit of its noise.
VOTE_SHARE, LEAST_VOTERS, VOTERS_PER_NOISE = 0.005, 1500, 40
# The counts' share of the budget is this times the root of noise * items / users, within the limits.
COUNT_SHARE, COUNT_SHARE_LIMITS = 0.075, (0.02, 0.3)
# Noise has eigenvalues near noise * sqrt(head), and the weakest useful taste has about this * users / head.
WEAKEST_TASTE = 3.55
# A small catalogue has ample data once this many times its size is affordable.
AMPLE_MULTIPLE = 5
# The search has a few directions, one more for so many affordable items, and at most one for so many items.
LEAST_RANK, AFFORDABLE_PER_RANK, ITEMS_PER_RANK = 3, 26, 3
# The part of the head that the first of several rounds covers.
FIRST_HEAD_SHARE = 0.8
# An eigenvalue is a taste at this many times the noise's. With a top one less clear than this, it takes two.
CLEAR_EIGENVALUE, LEAST_CLARITY = 2.1, 5.0


@dataclass(frozen=True)
class Plan:
    """Rounds of pairs among the `head` most popular items. Each takes `share` of the budget."""

    rounds: int
    share: float
    head: int
    first_head: int
    """The first round's, which has no known directions to aim at."""
    rank: int
    """The most directions to look for."""
    history_length: float
    """The mean number of head items in a history."""
    is_ample: bool
    """Whether the noise is so slight that the pairs need no prior."""
    clarity: float
    """What `Search.clarity` would be if items were independent."""

    @property
    def active_share(self) -> float:
        """The share of users who have a head item, were the lengths geometric."""
        return self.history_length / (1 + self.history_length)

    @property
    def cap(self) -> float:
        """The cap on a block, which leaves a history of a quarter of the mean length whole."""
        return float(np.clip(2 / math.sqrt(self.history_length), TIGHTEST_CAP, 1))


def check_options(options: ModelOptions, items: int) -> None:
    if min(options.head or 0, items) > LARGEST_HEAD:
        raise SettingsError(f"the spectral trainer takes a --head of at most {LARGEST_HEAD:,} items")
    if (options.rounds or 0) > MOST_ROUNDS:
        raise SettingsError(f"the spectral trainer takes at most {MOST_ROUNDS} --rounds")


def is_forced(options: ModelOptions) -> bool:
    """Whoever asks for a number of rounds gets them, however thin the data."""
    return options.rounds is not None


def count_share(sums: PrivateSum, items: int) -> float:
    """The budget for counts. Thin data needs more, and so do few visits."""
    share = max(COUNT_SHARE * math.sqrt(sums.noise_std(1.0) * items / sums.users), COUNT_SHARE_LIMITS[0])
    return min(math.sqrt(share * sums.small(share)), COUNT_SHARE_LIMITS[1])


def vote_fraction(sums: PrivateSum, earlier: int) -> float:
    """The share of users whose votes against `earlier` models are enough to stand out of the noise."""
    return min(1.0, max(LEAST_VOTERS, VOTERS_PER_NOISE * sums.noise_std(VOTE_SHARE / earlier)) / sums.users)


def plan_pairs(
    counts: Counts, noise: float, budget: float, options: ModelOptions, most_rounds: int | None = None
) -> Plan | None:
    """How to spend `budget`, at which one sum of terms has `noise`. None if popularity is the better use."""
    expected = np.sort(counts.expected)[::-1] + counts.vote / 1000
    items = len(expected)
    lengths = np.cumsum(expected) / counts.vote / counts.users
    affordable = (WEAKEST_TASTE * counts.users / noise) ** (2 / 3) if noise else math.inf
    is_ample, rounds = affordable >= min(AMPLE_FROM, AMPLE_MULTIPLE * items), options.rounds
    if rounds is None:
        rounds = 1 if is_ample else 2 if affordable >= TWO_ROUNDS_FROM else ROUNDS
        rounds = min(rounds, most_rounds or rounds)
    largest = ONE_ROUND_HEAD if rounds == 1 and not noise else HEADS_BY_ROUNDS.get(rounds, MANY_ROUNDS_HEAD)
    # Short histories hold few pairs. The top eigenvalue is predicted as if items were independent.
    sizes, active = np.arange(1, items + 1), lengths / (1 + lengths)
    top_eigenvalue = counts.users * active * lengths * (np.cumsum(expected**2) / np.cumsum(expected) ** 2)
    # Only active users would be told apart, while everyone loses the counts that the budget could buy.
    is_clear = active * top_eigenvalue >= LEAST_SIGNAL * noise * np.sqrt(sizes / 2)
    learnable = sizes[is_clear & (expected >= max(noise, 2 * counts.vote))].max(initial=0)
    head = int(min(affordable, largest, learnable))

    tenth = expected[min(9, items // 2)]
    too_thin = head < min(SMALLEST_HEAD, items / 2) or tenth < LEAST_COUNT * counts.noise
    if rounds == 0 or items < 2 or (too_thin and not is_forced(options)):
        return None
    head = min(options.head or max(head, SMALLEST_HEAD), items)
    useful = min(LEAST_RANK + affordable / AFFORDABLE_PER_RANK, 1 + head / ITEMS_PER_RANK, LARGEST_RANK)
    rank = min(options.rank or int(useful), head)
    return Plan(
        rounds=rounds,
        share=budget / rounds,
        head=head,
        first_head=head if rounds == 1 else max(int(FIRST_HEAD_SHARE * head), rank, min(head, SMALLEST_HEAD)),
        rank=rank,
        history_length=float(lengths[head - 1]),
        is_ample=is_ample,
        clarity=top_eigenvalue[head - 1] / noise / math.sqrt(head / 2) if noise else math.inf,
    )


def extended_head(head: int, options: ModelOptions) -> int:
    """How many items get factors when attributes are found to matter."""
    return options.head or max(head, min(EXTENSION * head, ONE_ROUND_HEAD))


def published_rank(head: int, rank: int, options: ModelOptions) -> int:
    """The rank of the model that is made from curved loadings of `rank` columns."""
    return min(options.rank or min(RANK_GROWTH * rank, LARGEST_RANK), head)
