"""Jobs that follow one another: who can pay for the next, what it starts from, and which model is served."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.models.base import Model, Trained
from veilrec.models.validation import preferences
from veilrec.privacy.accounting import Budget, Release
from veilrec.privacy.fields import axes_of
from veilrec.privacy.ledger import Charge, Ledger
from veilrec.privacy.options import Mechanism
from veilrec.privacy.private_sum import PrivateSum
from veilrec.training.run import Run

# Noise is paid once a round, so two jobs learn less than one with the devices of both. A job waits until this
# share of the devices can pay for it.
WORTH_A_JOB = 0.25
# What is popular lately goes stale, so a model that follows it waits only for this many.
WORTH_A_TREND = 500
VOTE_SHARE, VOTERS = 0.01, 3000

_KEPT = "Users did not prefer the new model, so this run holds the earlier one. Its new evidence is kept."


def able_clients(
    ledger: Ledger, clients: Collection[int], budget: Budget, mechanism: Mechanism, period: int | None = None
) -> np.ndarray:
    """Those who can pay for a whole job of `budget`: new installs, and devices with enough left."""
    whole = Release(name="a job", noise_multiplier=budget.noise_multiplier(1, mechanism), mechanism=mechanism)
    ids = np.fromiter(clients, np.int64, len(clients))
    return ids[ledger.able(ids, Charge(release=whole, period=period))]


def is_worth_a_job(able: int, enrolled: int, served: Run | None = None) -> bool:
    has_trend = served is not None and served.result["choices"].get("trend")
    return able >= max(1, min(WORTH_A_JOB * enrolled, WORTH_A_TREND if has_trend else enrolled))


def grown(model: Model, catalogue: Catalogue) -> Model:
    """Devices are asked only about models of the whole catalogue. Items that one does not know come last."""
    model = model.on_catalogue(catalogue)
    newer, padded = len(catalogue) - len(model.popularity), dict[str, Any]()
    for name, axes in axes_of(type(model)).items():
        if "items" in axes:
            widths = [(0, newer * (axis == "items")) for axis in axes]
            padded[name] = np.pad(getattr(model, name), widths, "constant" if axes[1:] else "minimum")
    return replace(model, **padded)


@dataclass(frozen=True)
class Earlier:
    """The run that a job follows. `ledger` is the one that all jobs are charged to."""

    run: Run
    evidence: dict[str, Any] | None
    ledger: Ledger

    @classmethod
    def read(cls, folder: Path, ledger: Ledger) -> Self:
        run = Run.open(folder)
        return cls(run, run.evidence(), ledger)

    def check(self, catalogue: Catalogue) -> None:
        if catalogue.ids[: len(self.run.catalogue)] != self.run.catalogue.ids:
            raise SettingsError("a job can follow an earlier run only if its catalogue has just gained items")

    def judge(self, trained: Trained, sums: PrivateSum, share: float, catalogue: Catalogue) -> Trained:
        """The new model, unless users clearly prefer the served one.

        One that started again, from far fewer reports, must be clearly preferred itself.
        """
        served = grown(self.run.model, catalogue)
        reports = sum(turnout.accepted for _, turnout in sums.rounds)
        is_thin = (
            not (self.evidence and trained.evidence) and 2 * reports < self.run.result["cost"]["reports"]
        )
        (margin,), doubt = preferences(sums, [served], trained.model, share, min(1, VOTERS / sums.users))
        if margin > (doubt if is_thin else -doubt):
            return replace(trained, choices=trained.choices | {"replaced": True})
        choices = self.run.result["choices"] | {"replaced": False}
        return replace(trained, model=served, choices=choices, notes=(_KEPT,))
