"""Clean, attacked and defended runs on the same data."""

from pathlib import Path
from typing import Any

from veilrec.data.dataset import Dataset
from veilrec.data.split import Split
from veilrec.evaluation.measures import Top
from veilrec.privacy.guarantee import OUTSIDE
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.runs.run import Run
from veilrec.server.training import Outcome
from veilrec.simulations.attacks.base import Attack
from veilrec.simulations.attacks.clients import infiltrate
from veilrec.simulations.attacks.options import AttackSettings
from veilrec.simulations.attacks.planning import attack_class, plan_attack
from veilrec.simulations.auditing.running import exact_figures
from veilrec.simulations.experiment import experiment
from veilrec.simulations.settings import Settings
from veilrec.simulations.training import SimulatedTraining, accuracy_of


def simulate_attack(
    data: Any, out: Path | None, settings: AttackSettings, progress: Progress, *, overwrite: bool = False
) -> Run:
    """The stored model is the one trained under attack with `settings`. The others are only measured."""
    # Refuses an unknown attack before the data is read.
    attack_class(settings)
    with experiment(data, out, settings, progress, overwrite=overwrite, publishes=False) as begun:
        split, attack = begun.split, plan_attack(begun.split.train, settings, begun.draft.task)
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
        summary = {
            "name": attack.name,
            "goal": attack.goal,
            "attackers": settings.attackers,
            "clients": attackers,
            "targets": [split.train.catalogue.ids[attack.target]],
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
