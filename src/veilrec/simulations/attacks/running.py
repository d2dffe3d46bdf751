"""Clean, attacked and defended runs on the same data."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np

from veilrec.data.dataset import Dataset
from veilrec.data.split import Split
from veilrec.errors import SettingsError
from veilrec.models.base import Model
from veilrec.privacy.guarantee import OUTSIDE
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.rounds import new_task
from veilrec.progress import Progress
from veilrec.runs.run import Run
from veilrec.server.training import Outcome, Training
from veilrec.simulations.attacks.base import ATTACKS, Attack
from veilrec.simulations.attacks.clients import infiltrate
from veilrec.simulations.attacks.options import AttackSettings, Goal
from veilrec.simulations.audit import exact_figures
from veilrec.simulations.settings import Settings
from veilrec.simulations.simulation import Simulation, randomness_for
from veilrec.simulations.training import budget_for, evaluate, experiment, users_for

for _module in ("shilling", "optimized", "disruption", "promotion", "adaptive"):
    importlib.import_module(f"{__package__}.{_module}")

_LEAKED_SHARE, _LEAKED_RANGE = 0.1, (50, 2000)
_COLD_QUANTILE, _POPULAR_ITEMS = 0.3, 20


def simulate_attack(
    data: Any, out: Path | None, settings: AttackSettings, progress: Progress, *, overwrite: bool = False
) -> Run:
    """The stored model is the one trained under attack with `settings`. The others are only measured."""
    attack_class(settings)
    with experiment(data, out, settings, progress, overwrite=overwrite) as run:
        rng = np.random.default_rng(int(run.draft.task, 16))
        attack = plan_attack(run.split.train, settings, rng)
        attackers = infiltrate(run.simulation, attack, np.random.default_rng(0))

        def measured(outcome: Outcome, simulation: Simulation) -> dict[str, Any]:
            found = outcome.defence(run.split.train.catalogue, simulation.protocol)
            return effects(outcome.trained.model, run.split, attack.target, settings) | found

        progress.say("Training with no attackers")
        runs = {"clean": measured(*_train(run.split, settings, None, progress)[:2])}
        if defended := settings.defense != "none":
            progress.say(f"Training with {attackers:,} attackers and no defence")
            undefended = settings.model_copy(update={"defense": "none"})
            runs["attacked"] = measured(*_train(run.split, undefended, attack, progress)[:2])
        progress.say(f"Training with {attackers:,} attackers and the defence {settings.defense}")
        outcome = run.simulation.run(run.training.run, progress)
        runs["defended" if defended else "attacked"] = measured(outcome, run.simulation)
        summary = {
            "name": attack.name,
            "goal": attack.goal,
            "attackers": settings.attackers,
            "clients": attackers,
            "targets": [run.split.train.catalogue.ids[attack.target]],
            "defense": settings.defense,
            "runs": runs,
            "guarantee": OUTSIDE,
        }
        return run.finish(outcome, "the simulated attackers are built from real histories", attack=summary)


def attacked(split: Split, settings: AttackSettings) -> tuple[Outcome, Attack, Simulation, Ledger]:
    """One training under attack, with nothing stored."""
    attack = plan_attack(split.train, settings, np.random.default_rng(settings.seed))
    outcome, simulation, ledger = _train(split, settings, attack, Progress())
    return outcome, attack, simulation, ledger


def attack_class(settings: AttackSettings) -> type[Attack]:
    if settings.attack not in ATTACKS:
        raise SettingsError(f"there is no attack {settings.attack!r}; choose from {', '.join(ATTACKS)}")
    kind = ATTACKS[settings.attack]
    if settings.goal and settings.goal not in kind.goals:
        raise SettingsError(f"{kind.name} cannot {settings.goal}; it can {' or '.join(kind.goals)}")
    return kind


def plan_attack(data: Dataset, settings: AttackSettings, rng: np.random.Generator) -> Attack:
    kind, histories = attack_class(settings), data.matrix
    goal = settings.goal or kind.goals[0]
    counts = np.bincount(histories.indices, minlength=histories.shape[1])
    target = (
        _choose_target(counts, goal, rng)
        if settings.target is None
        else data.catalogue.positions.get(settings.target)
    )
    if target is None:
        raise SettingsError(f"the target {settings.target!r} is not in the catalogue")
    users = histories.shape[0]
    leaked = histories[rng.permutation(users)[: int(np.clip(_LEAKED_SHARE * users, *_LEAKED_RANGE))]]
    fillers = settings.fillers or max(1, int(np.median(np.diff(histories.indptr))))
    return kind(goal, target, settings.attackers, fillers, counts, leaked)


def exposure(model: Model, split: Split, target: int) -> float | None:
    """ER@10: of the honest users who lack the target, the share who have it in their top 10."""
    histories = split.train.matrix
    lacking = histories[:, [target]].toarray()[:, 0] == 0
    lists = model.top(histories, attributes=split.train.user_attributes)[0]
    return float((lists[lacking] == target).any(1).mean()) if lacking.any() else None


def effects(model: Model, split: Split, target: int, settings: Settings) -> dict[str, Any]:
    metrics = evaluate(model, split)
    accuracy = {name: metrics.get(name) for name in ("ndcg@10", "recall@10", "coverage@10")}
    audit = exact_figures(model, split, **settings.model_dump(include={"group", "risk", "unknown_risk"}))
    return {
        "er@10": exposure(model, split, target),
        **accuracy,
        "recgap": (audit["fairness"] or {}).get("recgap", {}).get("ndcg@10"),
        "cvar": (audit["health"] or {}).get("cvar", {}).get("0.95"),
    }


def _choose_target(counts: np.ndarray, goal: Goal, rng: np.random.Generator) -> int:
    if goal == "bury":
        return int(rng.choice(np.argsort(-counts, kind="stable")[:_POPULAR_ITEMS]))
    used = counts > 0
    return int(rng.choice(np.flatnonzero(used & (counts <= np.quantile(counts[used], _COLD_QUANTILE)))))


def _train(
    split: Split, settings: Settings, attack: Attack | None, progress: Progress
) -> tuple[Outcome, Simulation, Ledger]:
    budget = budget_for(settings, len(split.train.users))
    simulation, ledger = Simulation(users_for(split, settings), settings, budget), Ledger(budget)
    if attack:
        infiltrate(simulation, attack, np.random.default_rng(0))
    training = Training(
        split.train.catalogue, settings, simulation.protocol, ledger, new_task(randomness_for(settings))
    )
    return simulation.run(training.run, progress), simulation, ledger
