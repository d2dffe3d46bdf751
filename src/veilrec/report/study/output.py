"""A study on the screen, in its folder, and as a LaTeX table."""

import base64
import re
from pathlib import Path

from veilrec.report.page import render
from veilrec.report.study.summary import DAGGER, PLOTTED_PROVIDERS, Metric, Row, Summary, known_metrics
from veilrec.screen import table, visible
from veilrec.storage import write_atomically
from veilrec.training.run import REPORT

# The table shrinks to fit the page, so one long name would make all of it small.
_LONGEST_UNBROKEN_NAME = 32
# pdfLaTeX knows these signs only in mathematics. Letters of other scripts are left to the paper's own fonts.
_MATHS = dict(
    zip(
        "αβγδεζηθκλμνξπρστφχψωΓΔΘΛΠΣΦΩ≤≥≠≈∞",
        """alpha beta gamma delta varepsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi chi psi
        omega Gamma Delta Theta Lambda Pi Sigma Phi Omega leq geq neq approx infty""".split(),  # noqa: SIM905
        strict=True,
    )
)
_ESCAPES = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}
    | {sign: rf"\ensuremath{{\{name}}}" for sign, name in _MATHS.items()}
    | {
        DAGGER: r"\textdagger{}",
        "`": r"\textasciigrave{}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def study_text(summary: Summary) -> str:
    lines = [summary.title]
    for panel, rows in summary.panels.items():
        cells = [["", summary.x, *(metric.title for metric in summary.columns)]]
        for row in rows:
            means = (
                summary.mark(row, metric) + " +/-".join(filter(None, summary.cell(row, metric)))
                for metric in summary.columns
            )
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


def escaped(text: str) -> str:
    printable = "".join(filter(str.isprintable, " ".join(text.split())))
    # Two hyphens in a row would become one dash.
    return re.sub("-(?=-)", "-{}", printable.translate(_ESCAPES))


def latex_table(summary: Summary) -> str:
    columns = summary.columns
    x = r"$\varepsilon$" if summary.x == "epsilon" else escaped(summary.x)
    lines = [
        r"% Needs \usepackage[T1]{fontenc} and \usepackage{booktabs,graphicx}.",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{escaped(f'{summary.title}. {summary.legend}')}}}",
        r"\smallskip\setlength{\tabcolsep}{4pt}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(columns) + 1)}}}",
        r"\toprule",
        _line(["", x, *(escaped(metric.title) for metric in columns)]),
    ]
    for panel, rows in summary.panels.items():
        lines.append(r"\midrule")
        if panel:
            lines.append(_line([rf"\multicolumn{{{len(columns) + 2}}}{{l}}{{\emph{{{escaped(panel)}}}}}"]))
        for row in rows:
            name = escaped(row.curve) + "$^*$" * (row in summary.front)
            if len(row.curve) > _LONGEST_UNBROKEN_NAME:
                name = rf"\parbox[t]{{15em}}{{\raggedright {name}\strut}}"
            place = summary.x_text(row)
            place = r"$\infty$" if place == "inf" else escaped(place)
            lines.append(_line([name, place, *(_cell(summary, row, metric) for metric in columns)]))
    failed = [f"Cells that failed, and are left out: {len(summary.failures)}."] if summary.failures else []
    footnote = escaped(" ".join([*summary.statements, *failed]))
    lines += [
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {footnote}}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _cell(summary: Summary, row: Row, metric: Metric) -> str:
    mean, radius = map(escaped, summary.cell(row, metric))
    if metric.name == "ndcg" and row in summary.leaders:
        mean = rf"\textbf{{{mean}}}"
    return escaped(summary.mark(row, metric)) + r" $\pm$ ".join(filter(None, [mean, radius]))
