"""Finds what would stop a cell, without training it."""

import numpy as np

from veilrec.data.split import Split
from veilrec.errors import SettingsError, VeilrecError
from veilrec.models.popularity import Popularity
from veilrec.models.references.methods import method_named
from veilrec.privacy.dry_run import NoRounds
from veilrec.simulations.auditing.running import prepare
from veilrec.simulations.study.cells import Cell, target_of
from veilrec.simulations.study.sources import Splits
from veilrec.simulations.training import SimulatedTraining


class Checker:
    def __init__(self, splits: Splits) -> None:
        self._splits = splits
        self._last: dict[tuple[object, ...], Split] = {}

    def check(self, cell: Cell, label: str) -> None:
        try:
            self._check(cell)
        except VeilrecError as error:
            raise SettingsError(f"{label}: {error}" if label else str(error)) from error

    def _check(self, cell: Cell) -> None:
        split, settings = self._split(cell), cell.settings
        prepare(Popularity.of(np.ones(len(split.train.catalogue))), split, settings)
        if cell.watches_target:
            target_of(split, settings)
        if cell.reference:
            method = method_named(cell.reference)
            method.check(split.train)
            if method.setting:
                cell.validation_split(split)
            return
        job = SimulatedTraining.of(split, settings)
        try:
            job.training.run(NoRounds(job.simulation.sizes))
        except VeilrecError:
            raise
        except Exception:
            # The first round, or a plugin's own fault. That is no bad setting, and its cell reports it.
            return

    def _split(self, cell: Cell) -> Split:
        key = cell.source, cell.settings.split, cell.settings.holdout, cell.split_seed, cell.validation
        if key not in self._last:
            self._last = {key: cell.split(self._splits)}
        return self._last[key]
