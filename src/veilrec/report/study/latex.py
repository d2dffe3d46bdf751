"""A study's table for a paper."""

import re

from veilrec.report.study.summary import Metric, Row, Summary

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
        "`": r"\textasciigrave{}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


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
            lines.append(_line([name, place, *(_cell(row, metric) for metric in columns)]))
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


def _cell(row: Row, metric: Metric) -> str:
    return r" $\pm$ ".join(escaped(part) for part in row.cell(metric) if part)
