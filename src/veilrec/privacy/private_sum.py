"""The one way to learn anything about users: plan a round, charge it, and return its noisy sum."""

import copy
import dataclasses
import math
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn, Self

import numpy as np

from veilrec.crypto import ckks
from veilrec.errors import RefusedError, SettingsError, StorageError
from veilrec.privacy.accounting import Budget, Release
from veilrec.privacy.contribution import Shape
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Charge, Ledger
from veilrec.privacy.participation import Visits, unpack
from veilrec.privacy.query import GroupWeights, Query, SiloTraining
from veilrec.privacy.rounds import PRECISION, ProtocolTerms, Round, read_round

# Coarser integers than this would distort the factors of a term.
_LEAST_PRECISION = 1 << 14
_MOST_RAISE = 4


@dataclass(frozen=True)
class Turnout:
    """Who took part in a round and at what cost. All of it is public."""

    accepted: int = 0
    rejected: int = 0
    users: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    asked: int = 0
    reporters: str | None = None
    """Who was accepted, packed, from a collector that lets others take the places of those asked."""

    def __add__(self, other: Self) -> "Turnout":
        counts = vars(self).keys() - {"reporters"}
        return Turnout(**{name: getattr(self, name) + getattr(other, name) for name in counts})


@dataclass(frozen=True)
class NoisySum:
    """One array for each term, in units of one user's bound, with noise of deviation `noise_std` an entry."""

    parts: list[np.ndarray]
    noise_std: float
    turnout: Turnout
    scale: float = 1.0
    """How many users each one who was asked stands for. `parts`, `noise_std` and `users` include it."""

    @property
    def users(self) -> int:
        return self.turnout.users


class Collector(typing.Protocol):
    """Carries a round to the clients and their reports to the aggregators."""

    @property
    def sizes(self) -> np.ndarray:
        """The number of users that each client holds."""

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> tuple[np.ndarray, Turnout]:
        """The flat noisy sum over the clients at positions `cohort` of `sizes`."""


def public_cohort(round_: Round, clients: int) -> np.ndarray:
    """Who is asked, by a draw that anyone can repeat."""
    return np.sort(_public(round_.task, round_.index).choice(clients, round_.cohort, False))


def _public(task: str, index: int) -> np.random.Generator:
    return np.random.default_rng([int(task, 16), index])


class PrivateSum:
    """`sums(query, share)` spends `share` of `budget` on one noisy sum.

    A trainer that depends only on these sums and on public randomness resumes by running again: rounds
    found in the journal are replayed, and cost nothing. `total_budget` is what a deployment's parties
    allow all jobs together, if that is more than this `ledger` knows.

    With `visits`, a client reports in at most that many rounds. A share of the budget then becomes a share of
    the clients, who alone are charged, and their sum is scaled up to stand for everyone.
    """

    def __init__(
        self,
        collector: Collector,
        protocol: ProtocolTerms,
        ledger: Ledger,
        *,
        task: str = "0",
        budget: Budget | None = None,
        journal: Journal | None = None,
        participation: float = 1.0,
        total_budget: Budget | None = None,
        cohort: Callable[[Round, int], np.ndarray] = public_cohort,
        visits: int | None = None,
    ) -> None:
        self.protocol, self.ledger, self.budget = protocol, ledger, budget or ledger.budget
        self.rounds: list[tuple[Round, Turnout]] = []
        self._collector, self._task, self._journal = collector, task, journal
        self._participation, self._cohort = participation, cohort
        self._population = int(collector.sizes.sum())
        self._total_budget = total_budget if total_budget and math.isfinite(total_budget.epsilon) else None
        self._portion = self._mean_weight = self._growth = self._sharpness = 1.0
        self._riders: dict[str, typing.Any] = {}
        """Fields that every query gets."""
        if visits and protocol.silos:
            raise SettingsError("--visits is for devices; a silo is expected in every round")
        self.visits, least = visits, protocol.min_cohort
        self._visits = Visits(visits, len(collector.sizes), self.clients, least) if visits else None

    @property
    def users(self) -> int:
        """How many users a round is expected to reach."""
        return self._weighed(max(1, round(self._population * self._participation * self._growth)))

    @property
    def clients(self) -> int:
        return self._cohort_size(1.0)

    @property
    def is_private(self) -> bool:
        return math.isfinite(self.budget.epsilon)

    def portion(self, share: float) -> Self:
        """The same sums, with `share` of this budget counting as the whole."""
        part = copy.copy(self)
        part._portion = self._portion * share
        return part

    def on_items(self, items: np.ndarray) -> Self:
        """The same sums, with queries that see these items as the whole catalogue."""
        part = copy.copy(self)
        part._riders = self._riders | {"scope": items}
        return part

    def weighted(self, group: str, weights: Mapping[str, float], mean: float) -> Self:
        """The same sums with each group weighted, and everyone else by `mean`, which also scales `users`."""
        part, by_group = copy.copy(self), np.array([*weights.values(), mean])
        part._riders = self._riders | {"group_weights": vars(GroupWeights(group, list(weights), by_group))}
        part._mean_weight = mean
        return part

    def joining(self, growth: float, sharpness: float) -> Self:
        """The same sums, scaled up to `growth` times the users, to be pooled with earlier jobs' sums.

        The method `noise_std` then gives that of the pool, which is `sharpness` times less than a sum's own.
        """
        part = copy.copy(self)
        part._growth, part._sharpness = growth, sharpness
        return part

    @property
    def least_share(self) -> float:
        """With `visits`, a round takes at least this, since it needs a cohort."""
        return (
            2 * self.protocol.min_cohort / (self.clients * self.visits * self._portion) if self.visits else 0
        )

    def small(self, share: float) -> float:
        """The share for a small round. With `visits` it buys devices and not precision, so it takes more."""
        if not self.visits:
            return share
        return min(max(share, math.sqrt(share / self.visits)), _MOST_RAISE * share)

    def among(self, active: float) -> Self:
        """The same sums, where only this share of the users has anything to report. It scales `users`."""
        part = copy.copy(self)
        part._mean_weight = self._mean_weight * active
        return part

    def noise_std(self, share: float) -> float:
        """The `noise_std` that a sum of terms would have at `share`. A square's is sqrt(2) times smaller."""
        each, size = share * self._portion, self.clients
        if self._visits:
            each, size = self._visits.usual(each)
        scale = self.clients / size * self._growth / self._sharpness
        return self.protocol.noise_std(self._noise_multiplier(each), size) * scale

    def __call__(self, query: Query, share: float, *, fraction: float = 1.0, delta: float = 0.0) -> NoisySum:
        """Ask `fraction` of the usual cohort. That saves no budget, as the server sees who is asked.

        With `visits`, the share alone sets how many are asked.
        `delta` is charged too: the chance that the caller's use of the sum gives a user away.
        """
        each, size, asked, scale = share * self._portion, self._cohort_size(fraction), None, self._growth
        if self._visits:
            each, asked = self._visits.take(each, _public(self._task, len(self.rounds)))
            size, scale = len(asked), scale * self.clients / len(asked)
        multiplier = self._noise_multiplier(each)
        release = Release(name=query.name, noise_multiplier=multiplier, mechanism=self.protocol.mechanism)
        total = self._release(query, release, size, asked, delta)
        turnout = dataclasses.replace(total.turnout, users=self._weighed(round(total.users * scale)))
        parts = total.parts if scale == 1 else [part * scale for part in total.parts]
        return NoisySum(parts, total.noise_std * scale, turnout, scale)

    def silo_noise_multiplier(self, share: float, sampling_rate: float, steps: int) -> float:
        """The noise with which `steps` steps of DP-SGD, over all rounds, take `share` of the budget."""
        return self.budget.sampled_noise_multiplier(share * self._portion, sampling_rate, steps)

    def train_in_silos(self, query: SiloTraining, noise_multiplier: float) -> NoisySum:
        """The sum of the silos' updates. `noise_std` is 0, since the noise is already inside them."""
        release = Release(
            name=query.name,
            noise_multiplier=noise_multiplier,
            sampling_rate=query.sampling_rate,
            steps=query.steps,
        )
        return dataclasses.replace(self._release(query, release, self.clients), noise_std=0.0)

    def _weighed(self, users: int) -> int:
        return max(min(1, users), round(users * self._mean_weight))

    def _noise_multiplier(self, share: float) -> float:
        return self.budget.noise_multiplier(share, self.protocol.mechanism)

    def _cohort_size(self, fraction: float) -> int:
        clients = len(self._collector.sizes)
        wanted = round(clients * self._participation * fraction)
        return min(clients, max(wanted, 2 * self.protocol.min_cohort))

    def _release(
        self, query: Query, release: Release, size: int, asked: np.ndarray | None = None, delta: float = 0.0
    ) -> NoisySum:
        """The sum of `size` clients, who are drawn if none are `asked`. Then everyone pays."""
        require_cohort(self.protocol, size)
        paid = self.ledger.charges.get(f"{self._task}-{len(self.rounds)}")
        # Another version or machine may have worked out the same noise with other last digits.
        if paid and math.isclose(paid.release.noise_multiplier, release.noise_multiplier):
            release = release.model_copy(update={"noise_multiplier": paid.release.noise_multiplier})
        round_ = self._plan(query.shape, release, size, _LEAST_PRECISION if query.coarse else PRECISION)
        entry = self._replayed(round_)
        if entry is None:
            charge = Charge(release=release, leak=round_.charge.leak + delta, period=self.protocol.period)
            self.ledger.charge(round_.key, charge if asked is None else charge.by([]))
            cohort = self._cohort(round_, len(self._collector.sizes)) if asked is None else asked
            query = dataclasses.replace(query, **self._riders) if self._riders else query
            total, turnout = self._collector.collect(round_, query, cohort)
            if asked is not None:
                # Only now is it known who pays. If they cannot, the sum is neither stored nor used.
                paying = unpack(turnout.reporters) if turnout.reporters else asked
                self.ledger.charge(round_.key, charge.by(paying))
            entry = {"total": total, "turnout": vars(turnout), "round": round_.model_dump_json()}
            if self._journal:
                self._journal.put(round_.key, entry)
        turnout = Turnout(**entry["turnout"] | {"asked": size})
        self.rounds.append((round_, turnout))
        unit = round_.bounds.unit
        noise_std = self.protocol.noise_std(release.noise_multiplier, turnout.accepted) * round_.limit / unit
        return NoisySum(round_.shape.unflatten(entry["total"] / unit), noise_std, turnout)

    def _replayed(self, round_: Round) -> dict[str, typing.Any] | None:
        entry = self._journal.get(round_.key) if self._journal else None
        if entry is None:
            # Only the last round charged can have been cut off before anyone saw its sum.
            following = round_.model_copy(update={"index": round_.index + 1})
            if self.is_private and following.key in self.ledger.charges:
                raise StorageError(f"the sum of round {round_.index} is lost, and cannot be released again")
            return None
        stored = read_round(entry["round"])
        if (stored.release, stored.shape, stored.limit) != (round_.release, round_.shape, round_.limit):
            raise StorageError(f"round {round_.index} was made with other settings, and cannot be resumed")
        return entry

    def _plan(self, shape: Shape, release: Release, cohort: int, limit: int = PRECISION) -> Round:
        reach = float(self._collector.sizes.max())
        if self.protocol.noise_at != "aggregators":
            reach += release.noise_multiplier * 2 * (math.sqrt(shape.size) + 20)
        if self.protocol.aggregation == "ckks":
            room_for_noise = ckks.LARGEST_NOISE / max(1, release.noise_multiplier)
            limit = int(min(limit, ckks.largest_limit(cohort) / reach, room_for_noise))
            if limit < _LEAST_PRECISION:
                raise SettingsError(
                    f"a ckks sum of {cohort:,} reports and its noise could overflow; use --aggregation shares"
                )
        planned = Round(
            protocol=self.protocol,
            task=self._task,
            index=len(self.rounds),
            release=release,
            shape=shape,
            limit=limit,
            cohort=cohort,
            reach=reach,
        )
        # A round that version 0.1.0 charged goes on as it began.
        if self.ledger.charges.get(planned.key) == (wide := self._within_leak(planned)).charge:
            return wide
        return self._within_leak(planned.compacted())

    def _within_leak(self, round_: Round) -> Round:
        """Coarser integers leak less. A round takes half as much of the leak's delta as of the budget."""
        budget, multiplier = self._total_budget or self.ledger.budget, round_.release.noise_multiplier
        if not (multiplier and round_.charge.leak and math.isfinite(budget.epsilon)):
            return round_
        allowed = budget.leak_delta * (budget.noise_multiplier(1) / multiplier) ** 2 / 2
        # A client's only round counts twice in a ledger, and may carry a delta of its own.
        allowed *= 0.75 if self.visits else 1
        limit = max(_LEAST_PRECISION, int(round_.limit * min(1.0, allowed / round_.charge.leak)))
        return Round.model_validate(round_.model_dump() | {"limit": limit})


def require_cohort(protocol: ProtocolTerms, reports: int) -> None:
    if reports < protocol.min_cohort:
        raise RefusedError(
            f"a sum needs reports from {protocol.min_cohort} clients, and has {reports}; see --min-cohort"
        )


class FirstRoundReached(Exception):
    """The run has passed every check that comes before its first round."""


@dataclass(frozen=True)
class NoRounds:
    sizes: np.ndarray

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> NoReturn:
        raise FirstRoundReached
