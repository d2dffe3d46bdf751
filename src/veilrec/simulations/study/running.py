"""A study from its file to its folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from veilrec import plugins
from veilrec.client.lists import write_frame
from veilrec.errors import SettingsError
from veilrec.options import parse, read_toml
from veilrec.privacy.guarantee import OUTSIDE
from veilrec.progress import Progress
from veilrec.report.study.output import study_text, write_report
from veilrec.report.study.summary import Summary, check_axes
from veilrec.simulations.options import SimulationOptions
from veilrec.simulations.study.design import NONE, CellSettings, Point, StudyFile, points_of
from veilrec.simulations.study.results import Results, cell_entries, summary_frame, tests_frame
from veilrec.simulations.study.schedule import Slot, schedule
from veilrec.simulations.study.sources import Sources
from veilrec.simulations.study.store import Runner, Store
from veilrec.storage import write_json

_GIVEN = "the given data"


@dataclass(frozen=True, eq=False)
class Study:
    """`cells` has a row a cell, and `summary` one for each point and metric. Printing gives a table."""

    cells: pl.DataFrame = field(repr=False)
    summary: pl.DataFrame = field(repr=False)
    failures: Sequence[str]
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


def run_study(
    design: str | Path | Mapping[str, Any],
    out: Path | None,
    data: Any,
    execution: SimulationOptions,
    progress: Progress,
    *,
    dry_run: bool,
) -> Study:
    values, folder = (
        (design, Path()) if isinstance(design, Mapping) else (read_toml(design), Path(design).parent)
    )
    name = str(data) if isinstance(data, str | Path) else _GIVEN
    study = parse(StudyFile, values if data is None else {**values, "data": name})
    for path in study.plugins:
        plugins.load(folder / path)
    store, points = Store(out), points_of(study)
    x = _x_axis(study, points)
    check_axes(study.pareto, study.top)
    sources = Sources(folder, {} if data is None else {name: data}, progress)
    slots, skipped = schedule(study, points, sources)
    if dry_run:
        return _listing(slots, store, skipped)
    with store.writing():
        with closing(Runner(sources.splits, store, execution.workers, execution.ray, progress)) as runner:
            runner.run("Tuning", [trial for slot in slots for trial in slot.trials()])
            runner.run("Cells", [(own[0], str(slot)) for slot in slots if (own := slot.chosen(store))])
        results = Results(slots, store, study.seeds if study.same_split else ())
        read = [{"sha256": key, "read": str(own.train.description)} for key, own in sources.splits.items()]
        summary = Summary(
            title=study.title,
            x=x,
            top=study.top,
            pareto=study.pareto,
            rows=results.rows(x),
            notes=[*_notes(study, points, sources), *skipped],
            failures=results.failures(),
            provenance={"seeds": study.seeds, "data": read, **store.code},
        )
        finished = Study(
            results.cells(), summary_frame(summary.rows, summary.front), summary.failures, study_text(summary)
        )
        if out:
            _write(out, finished, results, summary)
            write_report(out, summary, pdf=study.pdf)
    return finished


def _x_axis(study: StudyFile, points: list[Point]) -> str:
    if study.x is None:
        swept = [name for point in points for name in point.swept]
        return "epsilon" if "epsilon" in swept or not swept else swept[0]
    x = study.x.replace("-", "_")
    if x not in CellSettings.option_fields() or not any(x in ("epsilon", *point.swept) for point in points):
        raise SettingsError(f"x must be epsilon or a setting under [sweep], and {study.x!r} is not")
    return x


def _listing(slots: list[Slot], store: Store, skipped: list[str]) -> Study:
    states = {
        f"{label} (a trial)": store.get(trial) is not None for slot in slots for trial, label in slot.trials()
    }
    listed = [*states.items()]
    for slot in slots:
        tuned = all(score is not None for score in slot.scores(store))
        listed.append((str(slot), tuned and "error" not in slot.record(store)))
    lines = [f"{'done  ' if done else 'to run'}  {label}" for label, done in listed]
    left = sum(not done for _, done in listed)
    count = f"{len(listed):,} cells, of which {left:,} to run. Nothing was run."
    cells = pl.DataFrame(listed, schema=["cell", "done"], orient="row")
    return Study(cells, pl.DataFrame(), [], "\n".join([*lines, *skipped, count]))


def _notes(study: StudyFile, points: list[Point], sources: Sources) -> Iterator[str]:
    yield (
        "NOT PRIVATE as a whole: the noise is seeded, and each cell is a separate release on the same users. "
        "An epsilon is what that one training would guarantee per user, if it were run alone and unseeded."
    )
    yield f"All figures are {OUTSIDE}."
    if any(point.candidates for point in points):
        yield "Tuned settings were chosen by NDCG on validation rows. Tuning is outside epsilon."
    if any(point.settings.sums == "direct" for point in points):
        yield (
            "Direct sums have the bounds and noise of the named aggregation, but skip its cryptography. "
            "Their bytes are the protocol's; their times are not."
        )
    if any(point.settings.attack != NONE for point in points):
        yield "Simulated attackers are built from real histories, which epsilon does not cover."
    if study.same_split and len(study.seeds) > 1:
        yield "All seeds share one split, so intervals cover the noise of training alone."
    if any(split.train.synthetic for split in sources.splits.values()):
        yield "The data is synthetic."


def _write(out: Path, study: Study, results: Results, summary: Summary) -> None:
    tables = {"results": study.cells, "summary": study.summary, "tuning": results.trials()}
    tables["tests"] = tests_frame(summary)
    for name, frame in tables.items():
        for path in (out / f"{name}.csv", out / f"{name}.parquet"):
            if frame.is_empty():
                path.unlink(missing_ok=True)
            else:
                write_frame(frame, path)
    fields = {"title": summary.title, "notes": summary.notes, "failures": summary.failures}
    write_json(
        out / "study.json", {**fields, **summary.provenance, "cells": cell_entries(results)}, secret=True
    )
