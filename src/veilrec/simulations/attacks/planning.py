"""From settings to an attack: its kind, its target, and what the attackers know."""

import importlib

import numpy as np

from veilrec.data.dataset import Dataset
from veilrec.errors import SettingsError
from veilrec.models.references.base import item_counts
from veilrec.simulations.attacks.base import ATTACKS, Attack
from veilrec.simulations.attacks.options import AttackSettings, Goal

# An attack enters ATTACKS when its class is defined.
for _module in ("shilling", "optimized", "disruption", "promotion", "adaptive"):
    importlib.import_module(f"{__package__}.{_module}")

_LEAKED_SHARE, _LEAKED_RANGE = 0.1, (50, 2000)
_COLD_QUANTILE, _POPULAR_ITEMS = 0.3, 20


def attack_class(settings: AttackSettings) -> type[Attack]:
    if settings.attack not in ATTACKS:
        raise SettingsError(f"there is no attack {settings.attack!r}; choose from {', '.join(ATTACKS)}")
    kind = ATTACKS[settings.attack]
    if settings.goal and settings.goal not in kind.goals:
        raise SettingsError(f"{kind.name} cannot {settings.goal}; it can {' or '.join(kind.goals)}")
    return kind


def plan_attack(data: Dataset, settings: AttackSettings, task: str | None = None) -> Attack:
    """With no seed, the run's `task` draws the target, so that it is the same when the run resumes."""
    rng = np.random.default_rng(int(task, 16) if task and settings.seed is None else settings.seed)
    kind, counts, users = attack_class(settings), item_counts(data), len(data.users)
    goal = settings.goal or kind.goals[0]
    if settings.target is None:
        target = _random_target(counts, goal, rng)
    elif settings.target in data.catalogue.positions:
        target = data.catalogue.positions[settings.target]
    else:
        raise SettingsError(f"the target {settings.target!r} is not in the catalogue")
    leaked = data.matrix[rng.permutation(users)[: int(np.clip(_LEAKED_SHARE * users, *_LEAKED_RANGE))]]
    fillers = settings.fillers or max(1, int(np.median(np.diff(data.matrix.indptr))))
    return kind(goal, target, settings.attackers, fillers, counts, leaked)


def _random_target(counts: np.ndarray, goal: Goal, rng: np.random.Generator) -> int:
    if goal == "bury":
        return int(rng.choice(np.argsort(-counts, kind="stable")[:_POPULAR_ITEMS]))
    used = counts > 0
    return int(rng.choice(np.flatnonzero(used & (counts <= np.quantile(counts[used], _COLD_QUANTILE)))))
