"""One training in a simulated federation: its split, its budget and its accuracy."""

import math
from dataclasses import dataclass, replace
from typing import Any

from veilrec.data.dataset import Dataset
from veilrec.data.split import Split, hold_out, with_test
from veilrec.errors import SettingsError
from veilrec.privacy.guarantee import catalogue_terms
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.rounds import new_task
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.simulations.options import Settings, SplitSettings
from veilrec.simulations.simulation import Simulation, randomness_for
from veilrec.training.draft import Identity
from veilrec.training.job import Outcome, Training, budget_for
from veilrec.training.selection import ADVICE, Candidates, Selection


@dataclass(frozen=True)
class SimulatedTraining:
    """The server's job, and the federation that answers it."""

    simulation: Simulation
    training: Training
    source: str
    """Where the catalogue comes from, unless the training selects it."""

    @staticmethod
    def of(
        split: Split, settings: Settings, task: str | None = None, *, publishes: bool = True
    ) -> "SimulatedTraining":
        """With a new ledger that stays in memory. Unless it `publishes` a model, it keeps every item."""
        data, budget = split.train, budget_for(settings, len(split.train.users))
        simulation = Simulation(users_for(split, settings), settings, budget)
        task = task or new_task(simulation.randomness)
        training = Training(data.catalogue, settings, simulation.protocol, Ledger(budget), task)
        if settings.public_catalogue:
            return SimulatedTraining(simulation, training, "declared")
        if data.synthetic or settings.listed_only:
            return SimulatedTraining(simulation, training, "table")
        if not publishes or math.isinf(settings.epsilon):
            return SimulatedTraining(simulation, training, "data")
        selection = Selection.of(data)
        if settings.sees_updates and not selection.listed.any():
            raise SettingsError(f"under {settings.defense}, no item can be named privately; {ADVICE}")
        return SimulatedTraining(simulation, replace(training, selection=selection), "table")

    def run(self, progress: Progress | None = None) -> Outcome:
        return self.simulation.run(self.training.run, progress)

    def guarantee(self) -> dict[str, Any]:
        ledger = self.training.ledger
        selected = any(charge.release.name == Candidates.name for charge in ledger.charges.values())
        return self.simulation.guarantee(ledger) | catalogue_terms("selected" if selected else self.source)


def split_seed(settings: SplitSettings) -> int:
    """The one that a new run would have."""
    return Identity.of(None, {}, "", randomness_for(settings)).split_seed


def split_of(dataset: Dataset, settings: SplitSettings, seed: int) -> Split:
    if settings.test is None:
        return hold_out(dataset, settings, seed)
    if settings.test.lower() == "none":
        return Split(dataset, None)
    return with_test(dataset, settings.test, settings)


def users_for(split: Split, settings: Settings) -> Users:
    """Only the RecGap gate reads test rows, after training. Without them it would count hits as misses."""
    return Users.from_dataset(split.train, None if settings.max_recgap is None else split.test)
