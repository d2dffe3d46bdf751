"""What a training would cost, from its sizes and settings alone."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.filesize import decimal

from veilrec.crypto.sealing import KEY_BYTES
from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.models.base import Task
from veilrec.models.gradient.plan import CHECK_SHARE, Plan, random_sizes
from veilrec.models.registry import trainer_name
from veilrec.models.spectral.counts import ItemCounts, ItemPairs
from veilrec.models.spectral.plan import (
    EXTENSION,
    VOTE_SHARE,
    check_options,
    plan_pairs,
    published_rank,
    vote_fraction,
)
from veilrec.models.spectral.trainer import count_items
from veilrec.models.validation import Vote
from veilrec.privacy.accounting import Budget, Release
from veilrec.privacy.contribution import Shape
from veilrec.privacy.guarantee import trust
from veilrec.privacy.ledger import Ledger, json_number
from veilrec.privacy.private_sum import NoisySum, NoRounds, PrivateSum, Turnout, require_cohort
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.report.page import table
from veilrec.simulations.hosting.direct import download_bytes, upload_bytes
from veilrec.simulations.options import Settings
from veilrec.simulations.training import budget_for
from veilrec.training.job import protocol_for
from veilrec.training.options import Population

# The k-th most popular item has users in proportion to 1 / (k + items * this), as in many catalogues.
_FLAT_SHARE = 0.01


@dataclass(frozen=True)
class Step:
    """A kind of round. Bytes are those of a client who is asked."""

    name: str
    noise_multiplier: float
    noise_std: float | None
    entries: int
    clients: int
    bytes_up: int
    bytes_down: int


class Rehearsal(PrivateSum):
    """Item counts come from an assumed popularity. Other sums have no parts, so they must not be read."""

    def __init__(
        self, population: Population, settings: Settings, protocol: ProtocolTerms, budget: Budget
    ) -> None:
        silos = settings.silos
        clients = silos or population.users
        each, larger = divmod(population.users, clients)
        sizes = each + (np.arange(clients) < larger) if silos else np.broadcast_to(np.int8(1), clients)
        super().__init__(
            NoRounds(sizes), protocol, Ledger(budget), task="0" * 16, participation=settings.participation
        )
        self.steps: Counter[Step] = Counter()
        self._population, self._rng = population, np.random.default_rng(0)

    @property
    def users(self) -> int:
        return max(1, round(self._population.users * self._participation))

    def note(
        self, release: Release, shape: Shape, broadcast: bytes, fraction: float = 1.0, times: int = 1
    ) -> float:
        """Record `times` rounds, and return the deviation of the noise in each entry of their sums."""
        cohort = self._cohort_size(fraction)
        require_cohort(self.protocol, cohort)
        round_ = self._plan(shape, release, cohort)
        noise = self._noise_std(release.noise_multiplier, cohort) * round_.limit / round_.bounds.unit
        step = Step(
            name=release.name,
            noise_multiplier=release.noise_multiplier,
            noise_std=None if round_.is_sampled else noise,
            entries=shape.size,
            clients=cohort,
            bytes_up=upload_bytes(round_),
            bytes_down=download_bytes(round_, broadcast),
        )
        self.steps[step] += times
        return noise

    def release_of(self, name: str, share: float) -> Release:
        return Release(
            name=name, noise_multiplier=self._noise_multiplier(share), mechanism=self.protocol.mechanism
        )

    def _release(self, query: Query, release: Release, fraction: float, delta: float = 0.0) -> NoisySum:
        noise = self.note(release, query.shape, query.encode(), fraction)
        parts = [self._counts(query.ceiling, noise)] if isinstance(query, ItemCounts) else []
        return NoisySum(parts, noise, Turnout(accepted=self.clients, users=self.users))

    def _counts(self, ceiling: float, noise: float) -> np.ndarray:
        items = self._population.items
        length = min(self._population.history_length, items / 2)
        shares = 1 / (np.arange(1, items + 1) + _FLAT_SHARE * items)
        holders = self.users * np.minimum(1, length * shares / shares.sum())
        return holders * min(ceiling, length**-0.5) + self._rng.normal(0, noise, items)


Sizes = tuple[int, int]
"""The head and the rank."""


def spectral(task: Task, sums: Rehearsal) -> Sizes | None:
    """None if the trainer would fall back to popularity."""
    check_options(task.options, len(task.catalogue))
    counts, budget = count_items(task)
    plan = plan_pairs(counts, sums.noise_std(budget - VOTE_SHARE), budget - VOTE_SHARE, task.options)
    if plan is None:
        counts.recounted(task, budget)
        return None
    for done, head in enumerate([plan.first_head, *[plan.head] * (plan.rounds - 1)]):
        known = np.zeros((head, plan.rank if done else 1), np.float32)
        sums(ItemPairs(np.arange(head), known, known[0], plan.cap), plan.share)
    fits, searched = plan.rounds, (plan.head, plan.rank)
    sizes = searched if plan.is_ample else (plan.head, published_rank(*searched, task.options))
    fraction = vote_fraction(sums.users, sums.noise_std(VOTE_SHARE / fits))
    models = _model(task, (0, 0)) + (fits - 1) * _model(task, searched) + _model(task, sizes)
    sums.note(sums.release_of(Vote.name, VOTE_SHARE), Vote([{}] * fits, {}).shape, models, fraction)
    return sizes


def gradient(task: Task, sums: Rehearsal) -> Sizes:
    """Sizes count the two item matrices and the item bias, since building the network would need torch."""
    options, plan = task.options, Plan.of(task)
    head, rank = sizes = spectral(plan.start(task), sums.portion(plan.start_share)) or random_sizes(task)
    if plan.rounds and sums.protocol.noise_at == "silo":
        rate, steps = options.sampling_rate, options.local_steps
        noise = sums.silo_noise_multiplier(plan.gradient_share, rate, steps * plan.rounds)
        release = Release(name="dp-sgd in silos", noise_multiplier=noise, sampling_rate=rate, steps=steps)
        sums.note(release, Shape.vector(head * (2 * rank + 1)), _weights(sizes), times=plan.rounds)
    elif plan.rounds:
        release = sums.release_of("gradient", plan.gradient_share / plan.rounds)
        shape = Shape(terms=(sizes, sizes, (head, 1)), cap=1)
        sums.note(release, shape, _weights(sizes), plan.fraction, plan.rounds)
    if plan.checks:
        vote = sums.release_of(Vote.name, CHECK_SHARE)
        sums.note(vote, Shape.vector(1), 2 * _model(task, sizes), plan.fraction, len(plan.checks))
    return sizes


def _weights(sizes: Sizes) -> bytes:
    """As long as a broadcast of two float32 matrices, a bias and the head's places."""
    head, rank = sizes
    return bytes(4 * head * (2 * rank + 3))


def _model(task: Task, sizes: Sizes) -> bytes:
    """A whole model also has each item's popularity."""
    return _weights(sizes) + bytes(4 * len(task.catalogue))


REHEARSALS = {"spectral": spectral, "dp-sgd": gradient}


_KEY = bytes(KEY_BYTES)


def forecast(population: Population, settings: Settings) -> dict[str, Any]:
    trainer, clients = trainer_name(settings), settings.silos or population.users
    if trainer not in REHEARSALS:
        raise SettingsError(f"only the built-in trainers can be planned, and not that of {settings.model}")
    if clients > population.users:
        raise SettingsError(f"{population.users:,} users cannot fill {clients:,} silos")
    protocol = protocol_for(
        settings,
        silos=settings.has_silos,
        helper_keys=(_KEY,) * settings.helpers if settings.aggregation == "shares" else (),
        key_holder=_KEY if settings.aggregation == "ckks" else b"",
    )
    budget = budget_for(settings, population.users)
    sums = Rehearsal(population, settings, protocol, budget)
    task = Task(Catalogue(("",) * population.items), sums, np.random.default_rng(0), settings)
    head, rank = REHEARSALS[trainer](task, sums) or (None, None)

    def per_client(direction: str) -> int:
        return round(
            sum(getattr(step, direction) * step.clients * n for step, n in sums.steps.items()) / clients
        )

    return {
        **population.model_dump(),
        "model": settings.model,
        "trainer": trainer,
        "clients": clients,
        "privacy": {
            "epsilon": json_number(budget.epsilon),
            "delta": budget.delta,
            "unit": "user",
            "trust": trust(protocol),
        },
        "head": head,
        "rank": rank,
        "rounds": sums.steps.total(),
        "steps": [vars(step) | {"rounds": times} for step, times in sums.steps.items()],
        "bytes_up_per_client": per_client("bytes_up"),
        "bytes_down_per_client": per_client("bytes_down"),
        "estimate": (
            "Head, rank, rounds and bytes are estimates: training chooses them from private counts. "
            f"This plan assumes {population.history_length:g} items a user (--history-length) and a "
            f"long-tailed popularity. Item attributes can give factors to {EXTENSION} times as many items, "
            "and gradient reports grow with those. The noise is exact for these rounds."
        ),
    }


def forecast_text(plan: dict[str, Any]) -> str:
    privacy, clients = plan["privacy"], plan["clients"]
    rows = [("", "rounds", "noise multiplier", "noise in the sum", "entries", "up", "down")]
    for step in plan["steps"]:
        in_sum = "in the silos" if step["noise_std"] is None else f"{step['noise_std']:,.1f}"
        figures = str(step["rounds"]), f"{step['noise_multiplier']:.2f}", in_sum, f"{step['entries']:,}"
        rows.append((step["name"], *figures, decimal(step["bytes_up"]), decimal(step["bytes_down"])))
    learned = (
        f"about {plan['head']:,} items get factors, of rank up to {plan['rank']}"
        if plan["head"]
        else "too thin to learn tastes at this budget, so everyone would get the most popular items"
    )
    claim = (
        "NOT PRIVATE: epsilon is infinite"
        if privacy["epsilon"] == "inf"
        else f"epsilon {privacy['epsilon']:g}, delta {privacy['delta']:g} per user; trust: {privacy['trust']}"
    )
    up, down = plan["bytes_up_per_client"], plan["bytes_down_per_client"]
    return "\n".join(
        [
            f"{plan['users']:,} users, {plan['items']:,} items, {plan['trainer']} trainer: {learned}",
            *table(rows),
            "Noise in the sum is its deviation in each entry. A user's report has a norm of at most 1.",
            f"Privacy: {claim}",
            f"Cost: {plan['rounds']} rounds, {decimal(up)} up and {decimal(down)} down per client; "
            f"{decimal(up * clients)} into the server from {clients:,} clients",
            f"Note: {plan['estimate']}",
        ]
    )
