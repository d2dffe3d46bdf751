"""A study on the screen and in its folder."""

import base64
from pathlib import Path

from veilrec.report.page import render
from veilrec.report.study.latex import latex_table
from veilrec.report.study.summary import PLOTTED_PROVIDERS, Summary, known_metrics
from veilrec.screen import table, visible
from veilrec.storage import write_atomically
from veilrec.training.run import REPORT


def study_text(summary: Summary) -> str:
    lines = [summary.title]
    for panel, rows in summary.panels.items():
        cells = [["", summary.x, *(metric.title for metric in summary.columns)]]
        for row in rows:
            means = (" +/-".join(filter(None, row.cell(metric))) for metric in summary.columns)
            cells.append([row.curve + " *" * (row in summary.front), summary.x_text(row), *means])
        lines += [panel] if panel else []
        lines += table(cells)
    failed = [f"FAILED {failure}" for failure in summary.failures]
    return visible("\n".join([*lines, summary.legend, *summary.statements, *failed]))


def write_report(out: Path, summary: Summary, *, pdf: bool) -> None:
    # A dry run and a study with no folder need no matplotlib.
    from veilrec.report.study.plots import figures

    folder = out / "figures"
    folder.mkdir(exist_ok=True)
    made = dict(figures(summary, ("svg", "pdf") if pdf else ("svg",)))
    ours = {*known_metrics(summary.top), "pareto", *(f"provider_{k + 1}" for k in range(PLOTTED_PROVIDERS))}
    for path in folder.iterdir():
        if path.stem in ours and path.suffix in (".svg", ".pdf") and path.name not in made:
            path.unlink()
    for name, content in made.items():
        write_atomically(folder / name, content)
    write_atomically(out / "table.tex", latex_table(summary).encode())
    images = {
        Path(name).stem: base64.b64encode(content).decode()
        for name, content in made.items()
        if name.endswith(".svg")
    }
    write_atomically(out / REPORT, render("study.html.j2", study=summary, images=images).encode())
