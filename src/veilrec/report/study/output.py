"""A study on the screen and in its folder."""

import base64
from pathlib import Path

from veilrec.report.page import render
from veilrec.report.study.latex import latex_table
from veilrec.report.study.plots import figures
from veilrec.report.study.summary import PLOTTED_PROVIDERS, Summary, known_metrics
from veilrec.storage import write_atomically


def study_text(summary: Summary) -> str:
    lines = [summary.title]
    for panel, rows in summary.panels.items():
        table = [["", summary.x, *(metric.title for metric in summary.columns)]]
        for row in rows:
            cells = (" +/-".join(filter(None, row.cell(metric))) for metric in summary.columns)
            table.append([row.curve + " *" * (row in summary.front), summary.x_text(row), *cells])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += [panel] if panel else []
        lines += ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
    failed = [f"FAILED {failure}" for failure in summary.failures]
    return "\n".join([*lines, summary.legend, *summary.statements, *failed])


def write_report(out: Path, summary: Summary, *, pdf: bool) -> None:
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
        name[:-4]: base64.b64encode(own).decode() for name, own in made.items() if name.endswith(".svg")
    }
    write_atomically(
        out / "report.html", render("study/study.html.j2", study=summary, images=images).encode()
    )
