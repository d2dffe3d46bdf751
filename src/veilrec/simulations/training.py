"""The main job: data in, a run out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from veilrec.data.dataset import Dataset
from veilrec.data.load import load
from veilrec.data.split import Split, hold_out, with_test
from veilrec.errors import SettingsError
from veilrec.evaluation.accuracy import summarize
from veilrec.models.base import Model
from veilrec.models.popularity import Popularity
from veilrec.models.registry import trainer_name
from veilrec.privacy.accounting import Budget, default_delta
from veilrec.privacy.guarantee import OUTSIDE, guarantee
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.runs.draft import Draft, Identity, check_destination, draft
from veilrec.runs.run import Run
from veilrec.server.training import Outcome, Training
from veilrec.simulations.settings import Settings
from veilrec.simulations.simulation import Simulation, randomness_for


@dataclass(frozen=True)
class Experiment:
    """A run from when its data is split until it is stored."""

    settings: Settings
    split: Split
    draft: Draft
    simulation: Simulation
    started: float

    @property
    def training(self) -> Training:
        return Training(
            self.split.train.catalogue,
            self.settings,
            self.simulation.protocol,
            self.draft.ledger,
            self.draft.task,
            # The detector's findings are not in the sums, so it starts again. It claims no epsilon.
            None if self.settings.defense == "detector" else self.draft.journal,
        )

    def finish(self, outcome: Outcome, void: str | None = None, **more: Any) -> Run:
        """Evaluate and store the run. `void` says why it is not private, and `more` goes into its result."""
        data, trained, protocol = self.split.train, outcome.trained, self.simulation.protocol
        result: dict[str, Any] = {
            "veilrec": version("veilrec"),
            "settings": self.settings.stored(),
            "data": data.description.to_dict() | {"synthetic": data.synthetic, "guarantee": OUTSIDE},
            "choices": trained.choices,
            "notes": [*trained.notes, *self._labels()],
            "metrics": evaluate(trained.model, self.split),
            "privacy": guarantee(self.draft.ledger, protocol, seeded=self.settings.seed is not None),
            "defence": outcome.defence(data.catalogue, protocol),
            "cost": outcome.cost() | {"seconds": round(time.perf_counter() - self.started, 2)},
        }
        if void:
            result["privacy"] |= {"private": False, "void": void}
        return self.draft.finish(Run(trained.model, data.catalogue, self.draft.ledger, result | more))

    def _labels(self) -> Iterator[str]:
        if self.split.train.synthetic:
            yield "The data is synthetic."
        if self.settings.sums == "direct":
            yield f"Sums were computed directly, with the bounds and noise of {self.settings.aggregation}."


def simulate(
    data: Any, out: Path | None, settings: Settings, progress: Progress, *, overwrite: bool = False
) -> Run:
    with experiment(data, out, settings, progress, overwrite=overwrite) as run:
        return run.finish(run.simulation.run(run.training.run, progress))


@contextmanager
def experiment(
    data: Any, out: Path | None, settings: Settings, progress: Progress, *, overwrite: bool = False
) -> Iterator[Experiment]:
    started = time.perf_counter()
    settings = settings.model_copy(update={"trainer": trainer_name(settings)})
    if out:
        check_destination(out, overwrite=overwrite)
    dataset = load(data, settings)
    budget = budget_for(settings, len(dataset.users))
    identity = Identity.of(out, settings.stored(), dataset.fingerprint(), randomness_for(settings))
    split = split_of(dataset, settings, identity.split_seed)
    progress.say(f"Read {split.train.description}")
    simulation = Simulation(users_for(split, settings), settings, budget)
    with draft(out, identity, budget, overwrite=overwrite) as begun:
        if paid := len(begun.ledger.charges):
            progress.say(f"Resuming, with {paid} rounds already paid for")
        yield Experiment(settings, split, begun, simulation, started)


def budget_for(settings: Settings, users: int) -> Budget:
    if settings.delta is not None and settings.delta * users >= 1:
        raise SettingsError(
            f"delta {settings.delta:g} would allow a whole history to be published; "
            f"with {users:,} users it must be below {1 / users:.2g}"
        )
    return Budget(settings.epsilon, settings.delta or default_delta(users))


def split_of(dataset: Dataset, settings: Settings, seed: int) -> Split:
    if settings.test is None:
        return hold_out(dataset, settings, seed)
    return (
        Split(dataset, None)
        if settings.test.lower() == "none"
        else with_test(dataset, settings.test, settings)
    )


def users_of(dataset: Dataset) -> Users:
    """Clients are given their training rows only."""
    return Users.of(dataset.matrix, dataset.user_attributes)


def users_for(split: Split, settings: Settings) -> Users:
    """Only the RecGap gate reads test rows, after training. Without them it would count hits as misses."""
    users = users_of(split.train)
    return users if settings.max_recgap is None else replace(users, held_out=split.test)


def evaluate(model: Model, split: Split) -> dict[str, Any]:
    """Accuracy and coverage, beside those of the exact popularity list."""
    histories, test = split.train.matrix, split.test
    if test is None or not test.nnz:
        return {}

    def measure(scorer: Model) -> dict[str, float]:
        return summarize(
            scorer.top(histories, attributes=split.train.user_attributes)[0], test, histories.shape[1]
        )

    popularity = Popularity.of(np.bincount(histories.indices, minlength=histories.shape[1]))
    return {**measure(model), "popularity": measure(popularity), "guarantee": OUTSIDE}
