"""What a training would cost, from its sizes and settings alone."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from rich.filesize import decimal

from veilrec.crypto.sealing import KEY_BYTES
from veilrec.data.dataset import Catalogue, binary_matrix
from veilrec.errors import SettingsError
from veilrec.models.base import Task
from veilrec.models.registry import trainer_for, trainer_name
from veilrec.privacy.accounting import Budget
from veilrec.privacy.guarantee import trust
from veilrec.privacy.ledger import Ledger, json_number
from veilrec.privacy.private_sum import PrivateSum, Turnout
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
from veilrec.protocol.reports import download_bytes, upload_bytes
from veilrec.screen import table
from veilrec.training.job import budget_for, protocol_for
from veilrec.training.options import Population, TrainingSettings
from veilrec.training.summary import visits_line

# The k-th most popular item has users in proportion to 1 / (k + items * this), as in many catalogues.
_FLAT_SHARE = 0.01
# These many made-up users stand for all, where a query cannot say what it expects.
_SAMPLE = 512
_KEY = bytes(KEY_BYTES)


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


class Rehearsal:
    """A collector that answers for an assumed population, and notes what each round would cost."""

    def __init__(
        self, population: Population, settings: TrainingSettings, budget: Budget, silos: int | None
    ) -> None:
        users, items = population.users, population.items
        if silos and silos > users:
            raise SettingsError(f"{users:,} users cannot fill {silos:,} silos")
        self.sizes = (
            users // silos + (np.arange(silos) < users % silos)
            if silos
            else np.broadcast_to(np.int8(1), users)
        )
        self.protocol = protocol_for(
            settings,
            silos=bool(silos),
            helper_keys=(_KEY,) * settings.helpers if settings.aggregation == "shares" else (),
            key_holder=_KEY if settings.aggregation == "ckks" else b"",
        )
        self.steps: Counter[Step] = Counter()
        self.queries: list[Query] = []
        self._settings, self._budget, self._users = settings, budget, users
        self._rng = np.random.default_rng(0)
        self._length = min(population.history_length, items / 2)
        shares = 1 / (np.arange(1, items + 1) + _FLAT_SHARE * items)
        self._chances = np.minimum(1, self._length * shares / shares.sum())

    def task(self, catalogue: Catalogue) -> Task:
        """Nothing real is released, so its ledger has no limit to check."""
        sums = PrivateSum(
            self,
            self.protocol,
            Ledger(Budget(math.inf, self._budget.delta)),
            task="0" * 16,
            budget=self._budget,
            total_budget=self._budget,
            participation=self._settings.participation,
            cohort=lambda *_: np.arange(0),
            visits=self._settings.visits,
        )
        return Task(
            catalogue, sums, np.random.default_rng(0), self._settings, self._settings.defense != "none"
        )

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> tuple[np.ndarray, Turnout]:
        release, unit = round_.release, round_.bounds.unit
        noise = self.protocol.noise_std(release.noise_multiplier, round_.cohort) * round_.limit / unit
        step = Step(
            name=release.name,
            noise_multiplier=release.noise_multiplier,
            noise_std=None if round_.is_sampled else noise,
            entries=round_.shape.size,
            clients=round_.cohort,
            bytes_up=upload_bytes(round_),
            bytes_down=download_bytes(round_, query.encode()),
        )
        self.steps[step] += 1
        self.queries.append(query)
        users = round(self._users * round_.cohort / len(self.sizes))
        if (mean := query.expected(self._chances, self._length)) is None:
            mean = query.clipped(self._sample, round_.bounds).total() / unit / _SAMPLE
        total = (users * mean + self._rng.normal(0, noise, len(mean))) * unit if mean.any() else mean
        return total, Turnout(accepted=round_.cohort, users=users)

    @cached_property
    def _sample(self) -> Users:
        items = len(self._chances)
        drawn = self._rng.choice(items, (_SAMPLE, round(self._length)), p=self._chances / self._chances.sum())
        rows = [np.unique(row) for row in drawn]
        return Users.of(binary_matrix(np.concatenate(rows), np.array([len(row) for row in rows]), items))


def forecast(population: Population, settings: TrainingSettings) -> dict[str, Any]:
    """`settings` may have a number of `silos`."""
    trainer, budget = trainer_for(settings), budget_for(settings, population.users)
    rehearsal = Rehearsal(population, settings, budget, getattr(settings, "silos", None))
    task = rehearsal.task(Catalogue(("",) * population.items))
    steps, clients = rehearsal.steps, len(rehearsal.sizes)
    if trainer.schedule:
        head, rank = trainer.schedule(task) or (None, None)
    else:
        trained = trainer.train(task)
        head, rank = len(trained.model.personal) or None, trained.choices.get("rank")

    def per_client(direction: str) -> int:
        return round(sum(getattr(step, direction) * step.clients * n for step, n in steps.items()) / clients)

    return {
        **population.model_dump(),
        "model": settings.model,
        "trainer": trainer_name(settings),
        "clients": clients,
        "visits": settings.visits,
        "privacy": {
            "epsilon": json_number(budget.epsilon),
            "delta": budget.delta,
            "unit": "user",
            "trust": trust(rehearsal.protocol),
        },
        "head": head,
        "rank": rank,
        "rounds": steps.total(),
        "steps": [vars(step) | {"rounds": times} for step, times in steps.items()],
        "bytes_up_per_client": per_client("bytes_up"),
        "bytes_down_per_client": per_client("bytes_down"),
        "estimate": (
            "Head, rank, rounds and bytes are estimates: training chooses them from private counts. "
            f"This plan assumes a public catalogue, {population.history_length:g} items a user "
            "(--history-length), a long-tailed popularity and tastes that stand out of the noise. If the "
            "first rounds show none, training learns no items. Rounds of groups cover more items than stand "
            "out of the noise, and this plan counts only those that do. Choosing the items privately, and "
            "following a trend, would each take a part of the budget. Item attributes cost none: they score "
            "every item in a blend, and add to what devices download. The noise is exact for these rounds."
        ),
    }


def forecast_text(plan: dict[str, Any]) -> str:
    privacy, clients = plan["privacy"], plan["clients"]
    # Rounds that differ by a few bytes share a row.
    alike = Counter[tuple[str, ...]]()
    for step in plan["steps"]:
        in_sum = "in the silos" if step["noise_std"] is None else f"{step['noise_std']:,.1f}"
        figures = f"{step['clients']:,}", f"{step['noise_multiplier']:.2f}", in_sum, f"{step['entries']:,}"
        alike[step["name"], *figures, decimal(step["bytes_up"]), decimal(step["bytes_down"])] += step[
            "rounds"
        ]
    titles = "", "rounds", "clients", "noise multiplier", "noise in the sum", "entries", "up", "down"
    rows: list[tuple[str, ...]] = [titles]
    rows += [(name, str(rounds), *cells) for (name, *cells), rounds in alike.items()]
    learned = (
        f"up to about {plan['head']:,} items are learned"
        + (f", at a rank up to {plan['rank']}" if plan["rank"] else "")
        if plan["head"]
        else "too thin to learn tastes at this budget, so lists would follow popularity and any attributes"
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
            *([visits_line(plan["visits"])] if plan["visits"] else []),
            f"Cost: {plan['rounds']} rounds, {decimal(up)} up and {decimal(down)} down per client; "
            f"{decimal(up * clients)} into the server from {clients:,} clients",
            f"Note: {plan['estimate']}",
        ]
    )
