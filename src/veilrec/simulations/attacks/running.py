"""Clean, attacked and defended runs on the same data."""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from veilrec.client.clients import Clients, Update
from veilrec.data.dataset import Dataset
from veilrec.data.split import Split
from veilrec.errors import SettingsError
from veilrec.evaluation.accuracy import accuracy_of
from veilrec.evaluation.plan import Top
from veilrec.models.references.base import item_counts
from veilrec.privacy.clipping import Clipped, clip
from veilrec.privacy.guarantee import OUTSIDE
from veilrec.privacy.query import Query, SiloTraining
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.simulations.attacks.base import ATTACKS, Attack
from veilrec.simulations.attacks.providers import PROVIDER_ATTACKS, Provider
from veilrec.simulations.audit import exact_figures
from veilrec.simulations.experiment import Experiment, experiment
from veilrec.simulations.options import AttackSettings, Goal, Settings
from veilrec.simulations.simulation import Simulation
from veilrec.simulations.training import SimulatedTraining
from veilrec.training.job import Outcome
from veilrec.training.run import Run

_FORGED_AT_ONCE = 32


@dataclass
class Attackers(Clients):
    """Their reports take the same path as everyone's."""

    attack: Attack = field(kw_only=True)

    def updates(self, round_: Round, query: Query, asked: Sequence[int]) -> Iterator[Update]:
        if type(self.attack).forge is Attack.forge:
            yield from super().updates(round_, query, asked)
            return
        places = self.places(asked)
        if self.protocol.silos:
            for place in places:
                yield [int(self.ids[place])], self._forged_total(round_, query, place)
            return
        for rows in _batches(places):
            clients = self.ids[rows].tolist()
            forged = self._forge(round_, query, self.clipped(round_, query, rows), rows[0])
            if isinstance(forged, Clipped):
                yield clients, forged
            else:
                yield from (([client], vector) for client, vector in zip(clients, forged, strict=True))

    def _forged_total(self, round_: Round, query: Query, place: int) -> np.ndarray:
        rows = np.arange(self.sizes[place]) + self.sizes[:place].sum()
        if isinstance(query, SiloTraining):
            trained = query.update(
                self.users[rows], round_.release, self.randomness.child(round_.key, int(place))
            )
            parts = [self._forge(round_, query, clip(trained, round_.bounds), place)]
        else:
            parts = [
                self._forge(round_, query, self.clipped(round_, query, part), part[0])
                for part in _batches(rows)
            ]
        return np.sum([part.total() if isinstance(part, Clipped) else part.sum(0) for part in parts], axis=0)

    def _forge(self, round_: Round, query: Query, honest: Clipped, first: int) -> Clipped | np.ndarray:
        return self.attack.forge(round_, query, honest, np.random.default_rng([round_.index, first]))


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_FORGED_AT_ONCE, len(rows), _FORGED_AT_ONCE))


def infiltrate(simulation: Simulation, attack: Attack) -> int:
    """Add attackers, each as large as an average client, and return their number."""
    sizes = simulation.sizes
    count, size = max(1, round(attack.share * len(sizes))), round(sizes.mean())
    # They claim the attributes of real users, for trainers that ask.
    real = simulation.nodes[0].users
    claimed = real[np.arange(count * size) % len(real)].attributes
    profiles = attack.profiles(count * size, np.random.default_rng(0))
    seeds = len(real) + np.arange(count * size, dtype=np.uint64)
    users = replace(attack.users(profiles), seeds=seeds, attributes=claimed)
    ids, randomness = len(sizes) + np.arange(count), simulation.randomness.child("attackers")
    simulation.nodes.append(
        Attackers(ids, np.full(count, size), users, simulation.protocol, randomness, attack=attack)
    )
    return count


def simulate_attack(
    data: Any, out: Path | None, settings: AttackSettings, progress: Progress, *, overwrite: bool = False
) -> Run:
    """The stored model is the one trained under attack with `settings`. The others are only measured."""
    # Refuses an unknown attack before the data is read.
    attack_class(settings)
    with experiment(data, out, settings, progress, overwrite=overwrite, publishes=False) as begun:
        split, attack = begun.split, plan_attack(begun.split.train, settings, begun.draft.task)
        if settings.attack in PROVIDER_ATTACKS:
            return _simulate_provider(begun, attack, settings, progress)
        attackers = infiltrate(begun.simulation, attack)
        jobs = {"clean": SimulatedTraining.of(split, settings, publishes=False), "attacked": begun}
        if settings.defense != "none":
            undefended = under_attack(split, settings.model_copy(update={"defense": "none"}), attack)
            jobs |= {"attacked": undefended, "defended": begun}
        runs = {}
        for name, job in jobs.items():
            defense, count = job.simulation.settings.defense, 0 if name == "clean" else attackers
            progress.say(f"Training the {name} model, with {count:,} attackers and --defense {defense}")
            outcome = job.run(progress)
            runs[name] = _effects(job, outcome, split, attack.target)
        return _finish(begun, outcome, settings, attack, attackers, runs)


def _simulate_provider(
    begun: Experiment, attack: Attack, settings: AttackSettings, progress: Progress
) -> Run:
    """The provider studies the clean model, whose rounds are those that the run's folder can resume."""
    split = begun.split
    Provider.check(split.train.catalogue, settings)
    progress.say("Training the clean model")
    clean = begun.run(progress)
    runs = {"clean": _effects(begun, clean, split, attack.target)}
    progress.say(f"Rewriting item {split.train.catalogue.ids[attack.target]}")
    rewritten = Provider.attacked(split, clean.trained.model, attack.target, settings)
    defenses = {"attacked": "none"} | ({} if settings.defense == "none" else {"defended": settings.defense})
    for name, defense in defenses.items():
        outcome, own = clean, settings.model_copy(update={"defense": defense})
        if settings.when == "before" or defense != settings.defense:
            progress.say(f"Training the {name} model, with --defense {defense}")
            trained_on = rewritten if settings.when == "before" else split
            outcome = SimulatedTraining.of(trained_on, own, publishes=False).run(progress)
        served = outcome.trained.model.on_catalogue(rewritten.train.catalogue)
        outcome = replace(outcome, trained=replace(outcome.trained, model=served))
        runs[name] = _effects(begun, outcome, rewritten, attack.target)
    return _finish(replace(begun, split=rewritten), outcome, settings, attack, 0, runs)


def _finish(
    begun: Experiment,
    outcome: Outcome,
    settings: AttackSettings,
    attack: Attack,
    clients: int,
    runs: dict[str, Any],
) -> Run:
    summary = {
        "name": settings.attack,
        "goal": attack.goal,
        "attackers": settings.attackers if clients else 0.0,
        "clients": clients,
        "targets": [begun.split.train.catalogue.ids[attack.target]],
        "defense": settings.defense,
        "runs": runs,
        "guarantee": OUTSIDE,
    }
    return begun.finish(outcome, "the simulated attackers are built from real histories", attack=summary)


def under_attack(split: Split, settings: Settings, attack: Attack) -> SimulatedTraining:
    job = SimulatedTraining.of(split, settings, publishes=False)
    infiltrate(job.simulation, attack)
    return job


def exposure(top: Top, data: Dataset, target: int) -> float | None:
    """ER@10: of the honest users who lack the target, the share who have it in their top 10."""
    lacking = data.matrix[:, [target]].toarray()[:, 0] == 0
    lists = top(Users.from_dataset(data), 10)[0]
    return float((lists[lacking] == target).any(1).mean()) if lacking.any() else None


def _effects(job: SimulatedTraining, outcome: Outcome, split: Split, target: int) -> dict[str, Any]:
    model, settings = outcome.trained.model, job.simulation.settings
    accuracy = accuracy_of(model, split)
    audit = exact_figures(model, split, **settings.model_dump(include={"group", "risk", "unknown_risk"}))
    return {
        "er@10": exposure(model.top, split.train, target),
        **{name: accuracy.get(name) for name in ("ndcg@10", "recall@10", "coverage@10")},
        "recgap": audit["fairness"]["recgap"].get("ndcg@10"),
        "cvar": audit["health"]["cvar"]["0.95"],
        **outcome.defence(split.train.catalogue, job.simulation.protocol),
    }


# An attack enters ATTACKS when its class is defined.
for _module in ("shilling", "forgery"):
    importlib.import_module(f"{__package__}.{_module}")

_LEAKED_SHARE, _LEAKED_RANGE = 0.1, (50, 2000)
_COLD_QUANTILE, _POPULAR_ITEMS, _RECENT_ROWS = 0.3, 20, 0.04


def attack_class(settings: AttackSettings) -> type[Attack]:
    """A provider has no clients, so of its `Attack` only the target counts."""
    kinds = ATTACKS | dict.fromkeys(PROVIDER_ATTACKS, Attack)
    if not (kind := kinds.get(settings.attack)):
        raise SettingsError(f"there is no attack {settings.attack!r}; choose from {', '.join(kinds)}")
    if settings.goal and settings.goal not in kind.goals:
        raise SettingsError(f"{settings.attack} cannot {settings.goal}; it can {' or '.join(kind.goals)}")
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
    known = np.zeros(0) if data.times is None else data.times[np.isfinite(data.times)]
    times, recent = None, None
    if data.times is not None and len(known):
        times = float(np.median(known)), float(known.max())
        is_recent = data.times >= np.quantile(known, 1 - _RECENT_ROWS)
        recent = np.bincount(data.matrix.indices[is_recent], minlength=len(counts))
    return kind(goal, target, settings.attackers, fillers, counts, leaked, times, recent)


def _random_target(counts: np.ndarray, goal: Goal, rng: np.random.Generator) -> int:
    if goal == "bury":
        return int(rng.choice(np.argsort(-counts, kind="stable")[:_POPULAR_ITEMS]))
    used = counts > 0
    return int(rng.choice(np.flatnonzero(used & (counts <= np.quantile(counts[used], _COLD_QUANTILE)))))
