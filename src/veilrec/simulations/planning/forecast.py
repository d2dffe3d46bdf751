"""A plan as JSON values and as text."""

from typing import Any

import numpy as np
from rich.filesize import decimal

from veilrec.crypto.sealing import KEY_BYTES
from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.models.base import Task
from veilrec.models.registry import trainer_name
from veilrec.models.spectral.plan import EXTENSION
from veilrec.privacy.guarantee import trust
from veilrec.privacy.ledger import json_number
from veilrec.report.text import table
from veilrec.server.training import protocol_for
from veilrec.simulations.planning.options import Population
from veilrec.simulations.planning.rehearsal import Rehearsal
from veilrec.simulations.planning.trainers import REHEARSALS
from veilrec.simulations.settings import Settings
from veilrec.simulations.training import budget_for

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
