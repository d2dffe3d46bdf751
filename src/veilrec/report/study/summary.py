"""A study's means over seeds, and the words that go with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from veilrec.errors import SettingsError
from veilrec.evaluation.figures import Figure, Merits, unbeaten
from veilrec.evaluation.significance import LEVEL, Contrast, Samples, contrasts
from veilrec.report.page import MISSING, number
from veilrec.screen import decimals

PLOTTED_PROVIDERS = 2
DAGGER = "\N{DAGGER}"


@dataclass(frozen=True)
class Metric:
    """`name` is its figure's, and `better` is 1 or -1. Values are shown in multiples of `unit`.

    With no `spec`, small values get more decimals.
    """

    name: str
    column: str
    title: str
    better: int
    spec: str = ""
    unit: float = 1
    in_table: bool = True
    logarithmic: bool = False


@dataclass(frozen=True, eq=False)
class Row:
    """One combination of settings. A `curve`'s rows differ in x, and a `panel`'s share their data."""

    series: str
    curve: str
    panel: str
    reference: bool
    settings: dict[str, Any]
    seeds: int
    figures: dict[str, Figure]
    labels: dict[str, Any]
    notes: tuple[str, ...] = ()
    context: str = ""
    """Within a panel, rows differ in this only if x is a setting of the data."""
    by_user: Samples = field(default_factory=dict)
    """Of NDCG."""

    def figure(self, metric: Metric) -> Figure | None:
        if metric.name == "epsilon":
            return None if self.reference else Figure(self.settings["epsilon"], math.nan, math.nan)
        own = self.figures.get(metric.column)
        return own and Figure(own.value / metric.unit, own.low / metric.unit, own.high / metric.unit)


def known_metrics(top: int) -> dict[str, Metric]:
    metrics = (
        Metric("epsilon", "epsilon", "Epsilon", -1, "g"),
        Metric("ndcg", f"ndcg@{top}", f"NDCG@{top}", 1),
        Metric("recall", f"recall@{top}", f"Recall@{top}", 1),
        Metric("recgap", "recgap", "RecGap", -1),
        Metric("coverage", "coverage", "Coverage", 1),
        Metric("gini", "gini", "Gini of exposure", -1, in_table=False),
        Metric("cvar", "cvar", "CVaR", -1),
        Metric("target_exposure", "target_exposure", "Target's exposure", -1),
        Metric("bytes_up", "bytes_up", "MB up per client", -1, ",.3f", 1e6, logarithmic=True),
        Metric("cpu_seconds", "cpu_seconds", "CPU seconds", -1, ",.2f", logarithmic=True),
    )
    return {metric.name: metric for metric in metrics}


def check_axes(pareto: tuple[str, str], top: int) -> None:
    names = known_metrics(top)
    if pareto[0] == pareto[1] or not set(pareto) <= set(names):
        raise SettingsError(f"pareto takes two of {', '.join(names)}")


@dataclass(frozen=True, eq=False)
class Summary:
    title: str
    x: str
    top: int
    pareto: tuple[str, str]
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    failures: Sequence[str] = ()
    provenance: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def metrics(self) -> list[Metric]:
        """Those that were measured, with the exposure of the largest providers."""
        columns = dict.fromkeys(name for row in self.rows for name in row.figures)
        providers = [name for name in columns if name.startswith("exposure of ")][:PLOTTED_PROVIDERS]
        return [metric for metric in known_metrics(self.top).values() if metric.column in columns] + [
            Metric(f"provider_{place}", name, name.replace("exposure", "Exposure", 1), 1, in_table=False)
            for place, name in enumerate(providers, 1)
        ]

    @property
    def columns(self) -> list[Metric]:
        return [metric for metric in self.metrics if metric.in_table]

    @cached_property
    def panels(self) -> dict[str, list[Row]]:
        """Each curve's rows are together, and references come last."""
        curves: dict[tuple[bool, str, str], list[Row]] = {}
        for row in self.rows:
            curves.setdefault((row.reference, row.panel, row.curve), []).append(row)
        panels: dict[str, list[Row]] = {}
        for (_, panel, _), own in curves.items():
            panels.setdefault(panel, []).extend(own)
        return panels

    def cell(self, row: Row, metric: Metric) -> tuple[str, str]:
        """The mean, and half the width of its interval if it has one. A panel's column has one format."""
        own = row.figure(metric)
        if own is None:
            return MISSING, ""
        spec = metric.spec or self._specs[row.panel, metric]
        return number(own, spec), number(own.high - own.value, spec) if own.high > own.low else ""

    @cached_property
    def _specs(self) -> dict[tuple[str, Metric], str]:
        return {
            (panel, metric): decimals(*(own.value for row in rows if (own := row.figure(metric))))
            for panel, rows in self.panels.items()
            for metric in self.columns
        }

    @cached_property
    def tests(self) -> list[Contrast[Row]]:
        """At each x, the federated row with the best NDCG against every other, and against the references."""
        rivals: dict[tuple[str, str], list[Row]] = {}
        for row in self.rows:
            if row.by_user and not row.reference and f"ndcg@{self.top}" in row.figures:
                rivals.setdefault((row.panel, self.x_text(row)), []).append(row)
        pairs, family, references = [], 0, [row for row in self.rows if row.reference]
        for rows in rivals.values():
            best = max(rows, key=lambda row: row.figures[f"ndcg@{self.top}"].value)
            rows += [row for row in references if (row.panel, row.context) == (best.panel, best.context)]
            pairs += [(best, row) for row in rows if row is not best]
            family += math.comb(len(rows), 2)
        return contrasts({row: row.by_user for row in self.rows}, pairs, family)

    @cached_property
    def leaders(self) -> set[Row]:
        return {test.first for test in self.tests if not test.second.reference}

    @cached_property
    def beaten(self) -> set[Row]:
        """The federated rows whose NDCG is significantly below their leader's."""
        clear = (test for test in self.tests if test.corrected_p < LEVEL and test.difference > 0)
        return {test.second for test in clear if not test.second.reference}

    def mark(self, row: Row, metric: Metric) -> str:
        return DAGGER * (metric.name == "ndcg" and row in self.beaten)

    @property
    def axes(self) -> list[Metric]:
        return [known_metrics(self.top)[name] for name in self.pareto]

    @cached_property
    def front(self) -> set[Row]:
        """The federated rows that no other on the same data beats on one axis and matches on the other."""
        rivals: dict[tuple[str, str], dict[Row, Merits]] = {}
        for row in self.rows:
            if not row.reference and (merit := self._merit(row)):
                rivals.setdefault((row.panel, row.context), {})[row] = merit
        front: set[Row] = set()
        for placed in rivals.values():
            best = set(unbeaten(placed.values()))
            front |= {row for row, merit in placed.items() if merit in best}
        return front

    @property
    def trusts(self) -> list[str]:
        """Epsilon's unit, delta and trust, with the curves that each statement holds for if they differ."""
        federated = [row for row in self.rows if not row.reference]
        epsilons = {row.settings["epsilon"] for row in federated}
        if epsilons == {math.inf}:
            return ["NOT PRIVATE: epsilon is infinite."]
        value = f"{min(epsilons):g} " if len(epsilons) == 1 else ""
        found: dict[str, dict[str, None]] = {}
        for row in federated:
            own = row.labels
            text = f"is {value}per {own['unit']}, at delta {own['delta_spent']:g}; trust: {own['trust']}."
            found.setdefault(text, {})[row.curve] = None
        return [
            f"For {'; '.join(curves)}, epsilon {text}" if len(found) > 1 else f"Epsilon {text}"
            for text, curves in found.items()
        ]

    @property
    def statements(self) -> list[str]:
        """All that must stand beside the figures."""
        lines = self.trusts
        if any(row.reference for row in self.rows):
            lines.append(
                "References add no noise. Apart from local-only and random, they pool everyone's data."
            )
        noted: dict[tuple[str, str], list[str]] = {}
        for row in self.rows:
            for note in row.notes:
                curve = ", ".join(filter(None, [row.panel, row.curve]))
                noted.setdefault((curve, note), []).append(self.x_text(row))
        lines += [
            f"{curve}, at {self.x} {', '.join(places)}, for one seed or more: {note}"
            for (curve, note), places in noted.items()
        ]
        return [*lines, *self.notes]

    @property
    def legend(self) -> str:
        first, second = (metric.title for metric in self.axes)
        legend = f"Means over seeds, with 95% intervals. * is on the Pareto front of {first} and {second}."
        if not self.leaders:
            return legend
        return (
            f"{legend} {DAGGER} is below the best federated NDCG at the same {self.x}, by a paired t-test "
            f"over users and seeds, at p < {LEVEL} after Holm's correction."
        )

    def x_text(self, row: Row) -> str:
        value = row.settings[self.x]
        if value is None:
            return MISSING if row.reference else "none"
        return f"{value:g}" if isinstance(value, float) else str(value)

    def _merit(self, row: Row) -> Merits | None:
        merits = [metric.better * own.value for metric in self.axes if (own := row.figure(metric))]
        return (merits[0], merits[1]) if len(merits) == 2 else None
