"""Records as a table with a row a cell, and as means over seeds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from scipy.stats import t as student

from veilrec.evaluation.figures import CONFIDENCE, Figure
from veilrec.report.study.summary import Row, Summary
from veilrec.simulations.study.cells import ndcg_by_user
from veilrec.simulations.study.design import CONTEXT, CellSettings, Point, describe, spelt
from veilrec.simulations.study.schedule import Slot
from veilrec.simulations.study.store import Store

_PRIVACY = ("unit", "trust", "noise_source")


@dataclass(frozen=True)
class Results:
    slots: Sequence[Slot]
    store: Store
    shared_seeds: Sequence[int] = ()

    @cached_property
    def varied(self) -> list[str]:
        """Epsilon, and the settings that are swept or differ between series."""
        points = dict.fromkeys(slot.point for slot in self.slots if not slot.point.reference)
        differing = [
            name
            for name in CellSettings.option_fields()
            if len({spelt(getattr(own.settings, name, None)) for own in points if name not in _tuned(own)})
            > 1
        ]
        return list(dict.fromkeys([*(name for own in points for name in own.swept), "epsilon", *differing]))

    @cached_property
    def _epsilons(self) -> set[float]:
        return {slot.point.settings.epsilon for slot in self.slots if not slot.point.reference}

    def cells(self) -> pl.DataFrame:
        rows = []
        for slot in self.slots:
            record, chosen = slot.record(self.store), slot.chosen(self.store)
            tuned = record.get("choices") if slot.point.reference else chosen and chosen[1]
            rows.append(
                self._naming(slot.point)
                | {"seed": slot.seed}
                | record.get("metrics", {})
                | _labels(slot.point, record)
                | {"tuned": _tuning(tuned), "error": record.get("error")}
            )
        return _frame(rows)

    def trials(self) -> pl.DataFrame:
        rows = {
            (slot.point, label): self._naming(slot.point)
            | {name: _plain(value) for name, value in choice.items()}
            | {"seed": trial.split_seed, "validation_ndcg": score}
            | {"error": (self.store.get(trial) or {}).get("error")}
            for slot in self.slots
            for (trial, label), (choice, _), score in zip(
                slot.trials(), slot.point.candidates, slot.scores(self.store), strict=True
            )
        }
        return _frame(list(rows.values()))

    def failures(self) -> list[str]:
        records = [(str(slot), slot.record(self.store)) for slot in self.slots]
        records += [
            (f"{label} (a trial)", self.store.get(trial) or {})
            for slot in self.slots
            for trial, label in slot.trials()
        ]
        return list(dict.fromkeys(f"{label}: {own['error']}" for label, own in records if "error" in own))

    def rows(self, x: str) -> list[Row]:
        """One for each point that has a finished cell."""
        done: dict[Point, list[tuple[Slot, dict[str, Any]]]] = {}
        for slot in self.slots:
            if "error" not in (record := slot.record(self.store)):
                done.setdefault(slot.point, []).append((slot, record))
        return [self._row(point, own, x) for point, own in done.items()]

    def _row(self, point: Point, done: list[tuple[Slot, dict[str, Any]]], x: str) -> Row:
        settings, records = self._settings(point), [record for _, record in done]
        panel = {name: settings[name] for name in self.varied if name in CONTEXT and name != x}
        # Epsilon is never left unsaid, even where it is fixed for each series.
        named = [*point.swept, *(["epsilon"] if len(self._epsilons) > 1 and not point.reference else [])]
        curve = {name: settings[name] for name in named if name != x and name not in CONTEXT}
        tuned = [_tuning(chosen[1]) for slot, _ in done if (chosen := slot.chosen(self.store))]
        names = dict.fromkeys(name for record in records for name in record["metrics"])
        figures = {name: over_seeds([own["metrics"].get(name) for own in records]) for name in names}
        default = "" if curve else f"{point.settings.model} ({point.settings.trainer})"
        return Row(
            series=point.series,
            curve=describe(point.series or default, curve),
            panel=describe("", panel),
            context=spelt(settings[x]) if x in CONTEXT else "",
            reference=point.reference,
            settings=settings,
            seeds=len(records),
            figures={name: figure for name, figure in figures.items() if figure},
            by_user={seed: ndcg_by_user(record) for slot, record in done for seed in self._seeds(slot)},
            labels=_labels(point, records[0])
            | {"tuned": "; ".join(filter(None, dict.fromkeys(tuned))) or None},
            notes=tuple(dict.fromkeys(note for record in records for note in record["notes"])),
        )

    def _seeds(self, slot: Slot) -> Sequence[int]:
        """A reference that ran once, on a split that all seeds share, stands for each of them."""
        return self.shared_seeds if slot.point.reference and self.shared_seeds else [slot.seed]

    def _naming(self, point: Point) -> dict[str, Any]:
        return {"series": point.series or None, "reference": point.reference} | self._settings(point)

    def _settings(self, point: Point) -> dict[str, Any]:
        """None where a setting does not apply, or is tuned."""
        return {
            name: None
            if (point.reference and name not in CONTEXT) or name in _tuned(point)
            else _plain(getattr(point.settings, name, None))
            for name in self.varied
        }


def over_seeds(samples: Sequence[float | None]) -> Figure | None:
    """The mean, with Student's 95% interval. One sample gives no interval."""
    known = np.array([sample for sample in samples if sample is not None], float)
    if len(known) < 2:
        return Figure(known[0], np.nan, np.nan) if len(known) else None
    radius = student.ppf((1 + CONFIDENCE) / 2, len(known) - 1) * known.std(ddof=1) / np.sqrt(len(known))
    return Figure(known.mean(), known.mean() - radius, known.mean() + radius)


def summary_frame(rows: Sequence[Row], front: set[Row]) -> pl.DataFrame:
    """One line for each point and metric."""
    return _frame(
        [
            {"series": row.series or None, "reference": row.reference}
            | row.settings
            | {"metric": name, "mean": figure.value, "low": figure.low, "high": figure.high}
            | {"seeds": row.seeds, "pareto": row in front}
            | row.labels
            for row in rows
            for name, figure in row.figures.items()
        ]
    ).fill_nan(None)


def tests_frame(summary: Summary) -> pl.DataFrame:
    """One line for each paired test."""
    return _frame(
        [
            {"panel": test.first.panel, summary.x: test.first.settings[summary.x]}
            | vars(test)
            | {"first": test.first.curve, "second": test.second.curve}
            for test in summary.tests
        ]
    )


def _labels(point: Point, record: dict[str, Any]) -> dict[str, Any]:
    privacy = record.get("privacy")
    if not privacy:
        return dict.fromkeys(("epsilon_spent", "delta_spent", *_PRIVACY, "sums"))
    spent = {"epsilon_spent": float(privacy["epsilon"]), "delta_spent": privacy["delta"]}
    return spent | {name: privacy[name] for name in _PRIVACY} | {"sums": point.settings.sums}


def _tuned(point: Point) -> dict[str, Any]:
    return point.candidates[0][0] if point.candidates else {}


def _tuning(chosen: dict[str, Any] | None) -> str | None:
    return describe("", chosen) if chosen else None


def _plain(value: Any) -> Any:
    return spelt(value) if isinstance(value, list | tuple) else value


def _frame(rows: list[dict[str, Any]]) -> pl.DataFrame:
    """Columns are in the order of the fullest row, since a failed cell has no metrics."""
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    frame = pl.DataFrame({name: [row.get(name) for row in rows] for name in names}, strict=False)
    return frame.cast({pl.Null: pl.String})


def cell_entries(results: Results) -> list[dict[str, Any]]:
    """Every slot with its settings and its record, less the values of single users, for `study.json`."""
    entries = []
    for slot in results.slots:
        cell, tuned = slot.chosen(results.store) or (slot.options[0], {})
        entry = {"series": slot.point.series, "seed": slot.seed, "key": results.store.key(cell)}
        entry["tuned"] = {name: spelt(value) for name, value in tuned.items()}
        record = {name: own for name, own in slot.record(results.store).items() if name != "by_user"}
        entries.append(entry | json.loads(cell.identity()) | record)
    return entries
