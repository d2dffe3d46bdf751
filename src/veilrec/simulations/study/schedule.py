"""From a study's points to its cells: seeds, references, and the trials that tuning needs."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from veilrec.data.split import Split
from veilrec.errors import SettingsError, VeilrecError
from veilrec.models.references.methods import method_named
from veilrec.simulations.study.cells import Cell, Record, check
from veilrec.simulations.study.design import NONE, CellSettings, Point, StudyFile, describe
from veilrec.simulations.study.sources import FILES, Sources
from veilrec.simulations.study.store import Store

_USUAL_REFERENCES = ("popularity", "local-only", "ease")


@dataclass(frozen=True, eq=False)
class Slot:
    """A point with one seed: one row of the results."""

    point: Point
    seed: int
    options: tuple[Cell, ...]
    """Its cell, or one for each of the point's candidates."""

    def __str__(self) -> str:
        return describe(str(self.point), {"seed": self.seed})

    def trials(self) -> Iterator[tuple[Cell, str]]:
        """Seeds that share a split share their trials."""
        for cell, (choice, _) in zip(self.options, self.point.candidates, strict=False):
            settings = cell.settings.model_copy(update={"seed": cell.split_seed})
            trial = replace(cell, settings=settings, validation=True, watches_target=False)
            yield trial, describe(str(self.point), choice | {"seed": cell.split_seed})

    def scores(self, store: Store) -> list[float | None]:
        """Each candidate's NDCG on validation rows, if its trial is done and did not fail."""
        ndcg = f"ndcg@{self.point.settings.top}"
        return [(store.get(trial) or {}).get("metrics", {}).get(ndcg) for trial, _ in self.trials()]

    def chosen(self, store: Store) -> tuple[Cell, dict[str, Any]] | None:
        """The cell to run and its tuned values. None while no trial has a score."""
        if not self.point.candidates:
            return self.options[0], {}
        scored = {place: score for place, score in enumerate(self.scores(store)) if score is not None}
        best = max(scored, key=scored.__getitem__, default=None)
        return None if best is None else (self.options[best], self.point.candidates[best][0])

    def record(self, store: Store) -> Record:
        chosen = self.chosen(store)
        return (chosen and store.get(chosen[0])) or {"error": "every trial of its tuning failed"}


def schedule(study: StudyFile, points: list[Point], sources: Sources) -> tuple[list[Slot], list[str]]:
    """The slots, each point having been checked on its data, and why any usual reference is left out."""
    watched = any(point.settings.attack != NONE for point in points)
    slots, skipped = [], []
    last: dict[tuple[object, ...], Split] = {}

    def cell(point: Point, settings: CellSettings, seed: int) -> Cell:
        split_seed = study.seeds[0] if study.same_split else seed
        # The source's hash stands for every file.
        own = dict.fromkeys(FILES) | {"data": "", "seed": seed, "workers": 1}
        source, settings = sources.digest_of(settings), settings.model_copy(update=own)
        if point.reference:
            return Cell(source, settings, split_seed, reference=point.series)
        return Cell(source, settings, split_seed, watches_target=watched)

    def split(cell: Cell) -> Split:
        key = cell.source, cell.settings.split, cell.settings.holdout, cell.split_seed, cell.validation
        if key not in last:
            last.clear()
            last[key] = cell.split(sources.splits)
        return last[key]

    def slots_of(point: Point) -> list[Slot]:
        candidates = [settings for _, settings in point.candidates] or [point.settings]
        seeds = study.seeds[:1] if point.reference and study.same_split else study.seeds
        own = [Slot(point, seed, tuple(cell(point, each, seed) for each in candidates)) for seed in seeds]
        for checked, label in (*own[0].trials(), (own[0].options[0], str(point))):
            try:
                check(checked, split(checked))
            except VeilrecError as error:
                raise SettingsError(f"{label}: {error}" if label else str(error)) from error
        return own

    for point in points:
        slots += slots_of(point)
    for point in _references(study, points):
        try:
            slots += slots_of(point)
        except VeilrecError as error:
            if study.references is not None:
                raise
            skipped.append(f"A reference is left out: {error.__cause__ or error}.")
    return slots, skipped


def _references(study: StudyFile, points: list[Point]) -> list[Point]:
    names = _USUAL_REFERENCES if study.references is None else study.references
    made = (point.as_reference(method_named(name).name) for name in names for point in points)
    return list({json.dumps([own.series, own.settings.stored()]): own for own in made}.values())
