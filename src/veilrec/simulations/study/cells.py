"""One training and its figures."""

import base64
import functools
import json
import time
import traceback
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from veilrec.client.ranking import Ranker
from veilrec.data.split import Split, hold_out
from veilrec.data.synthetic import generate
from veilrec.errors import DataError, VeilrecError
from veilrec.evaluation.accuracy import accuracy, has_test_rows
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.references import fitted, validation_split
from veilrec.models.base import Model, Popularity
from veilrec.models.references.methods import method_named
from veilrec.models.registry import trainer_for
from veilrec.privacy.private_sum import NoRounds
from veilrec.privacy.query import query_class
from veilrec.privacy.users import Users
from veilrec.simulations.attacks.running import exposure, plan_attack, under_attack
from veilrec.simulations.audit import figures_of, prepare
from veilrec.simulations.study.design import NONE, CellSettings
from veilrec.simulations.study.sources import Splits
from veilrec.simulations.training import SimulatedTraining, split_seed
from veilrec.training.summary import held_back

Record = dict[str, Any]
"""JSON values: `metrics`, `privacy`, `choices`, `notes` and, but for a trial, `by_user`. Or else `error`."""


@dataclass(frozen=True)
class Cell:
    """All that decides a record, besides the code."""

    source: str
    settings: CellSettings
    split_seed: int
    reference: str | None = None
    validation: bool = False
    """Train on part of the training rows, and score on the rest of them."""
    watches_target: bool = False

    def identity(self) -> str:
        return json.dumps(vars(self) | {"settings": self.settings.stored()}, sort_keys=True)

    def split(self, splits: Splits) -> Split:
        """The split that `veilrec train` makes with this seed."""
        split = splits[self.source]
        if split.test is None:
            seed = split_seed(self.settings.model_copy(update={"seed": self.split_seed}))
            split = hold_out(split.train, self.settings, seed)
        _require_rows(split, "test")
        if not self.validation:
            return split
        return _require_rows(validation_split(split.train, self.settings, self.split_seed), "validation")

    def run(self, splits: Splits) -> Record:
        """Whatever goes wrong, in a plugin or anywhere else, fails this cell alone."""
        try:
            split = self.split(splits)
            if self.reference:
                model, record = self._fitted(self.reference, split)
            else:
                model, record, split = self._trained(split)
            ranker, plan, users = prepare(model, split, self.settings)
            record["metrics"] = self._measured(ranker, plan, users, split) | record["metrics"]
            if not self.validation:
                each = accuracy(ranker.top(users, plan.top)[0], split.test, plan.top)
                record["metrics"][f"mrr@{self.settings.top}"] = float(np.nanmean(each[f"mrr@{plan.top}"]))
                record["by_user"] = base64.b64encode(
                    zlib.compress(each[plan.ndcg].astype("<f4").data)
                ).decode()
            return json.loads(json.dumps(record, allow_nan=False))
        except VeilrecError as error:
            return {"error": str(error)}
        except (Exception, SystemExit) as error:
            return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}

    def _trained(self, split: Split) -> tuple[Model, Record, Split]:
        """The split comes back on the items that the run names. Beside attacks, it keeps every item."""
        settings = self.settings
        # Imports and compiled code are no part of the time that a cell takes.
        for name in trainer_for(settings).queries(settings, False):
            query_class(name)
        _warm_up()
        wall, cpu = time.perf_counter(), time.process_time()
        if settings.attack == NONE:
            job = SimulatedTraining.of(split, settings, publishes=not self.watches_target)
        else:
            job = under_attack(split, settings, plan_attack(split.train, settings))
        outcome = job.run()
        cost, trained = outcome.cost(), outcome.trained
        held = held_back({"choices": trained.choices})
        record = {
            "metrics": {
                "bytes_up": cost["bytes_up_per_client"],
                "bytes_down": cost["bytes_down_per_client"],
                "rounds_run": cost["rounds"],
                "rejected_reports": sum(turnout.rejected for turnout in outcome.turnouts),
                "seconds": time.perf_counter() - wall,
                "cpu_seconds": time.process_time() - cpu,
            },
            "privacy": job.guarantee(),
            "choices": trained.choices,
            "notes": [*trained.notes, *(["The gate held the model back."] if held else [])],
        }
        return trained.model, record, split.on_items(outcome.named)

    def _fitted(self, name: str, split: Split) -> tuple[Model, Record]:
        method = method_named(name)
        model, choices = fitted(method, split.train, self.settings, self.split_seed)
        return model, {"metrics": {}, "privacy": None, "choices": choices, "notes": method.notes(split.train)}

    def _measured(
        self, ranker: Ranker, plan: AuditPlan, users: Users, split: Split
    ) -> dict[str, float | None]:
        """The exact audit of the lists that devices would show."""
        audit = figures_of(ranker, replace(plan, brief=self.validation), users)
        metrics = {
            name.replace(f"@{plan.top}", f"@{self.settings.top}"): own
            for name, own in audit["accuracy"].items()
        }
        if self.validation:
            return metrics
        fairness, health = audit["fairness"], audit["health"]
        metrics |= {name: audit["catalogue"][name] for name in ("coverage", "gini", "novelty", "diversity")}
        metrics |= {"recgap": fairness["recgap"][plan.ndcg], "mean_risk": health["mean"]}
        metrics["matched_recgap"] = fairness["matched_recgap"]
        metrics["cvar"] = health["cvar"][str(self.settings.alpha)]
        metrics |= {f"ndcg of {name}": own[plan.ndcg] for name, own in fairness["groups"].items()}
        metrics |= {
            f"exposure of {name}": own["list_share"] for name, own in audit["providers"]["groups"].items()
        }
        if self.watches_target:
            metrics["target_exposure"] = exposure(ranker.top, split.train, target_of(split, self.settings))
        return metrics


def ndcg_by_user(record: Record) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(record["by_user"])), "<f4")


def target_of(split: Split, settings: CellSettings) -> int:
    """The attack's target. With no attack it is the one that an attack would have, as a baseline."""
    if settings.attack == NONE:
        goal = "bury" if settings.goal == "bury" else "push"
        settings = settings.model_copy(update={"attack": "love-hate", "goal": goal})
    return plan_attack(split.train, settings).target


@functools.cache
def _warm_up() -> None:
    settings = CellSettings(data="", sums="direct", rounds=2, seed=0, workers=1)
    SimulatedTraining.of(Split(generate(100, 40), None), settings).run()


def _require_rows(split: Split, kind: str) -> Split:
    if not has_test_rows(split):
        raise DataError(f"the histories are too short to hold out any {kind} rows")
    return split


def check(cell: Cell, split: Split) -> None:
    """Raises what a bad setting would raise when the cell is run."""
    settings = cell.settings
    prepare(Popularity.of(np.ones(len(split.train.catalogue))), split, settings)
    if cell.watches_target:
        target_of(split, settings)
    if cell.reference:
        method = method_named(cell.reference)
        method.check(split.train)
        if method.ladders:
            _require_rows(validation_split(split.train, settings, cell.split_seed), "validation")
        return
    job = SimulatedTraining.of(split, settings)
    try:
        job.training.run(NoRounds(job.simulation.sizes))
    except VeilrecError:
        raise
    except Exception:
        # The first round, or a plugin's own fault. That is no bad setting, and its cell reports it.
        return
