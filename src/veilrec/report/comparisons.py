"""Figures side by side: the feedback loop's over its cycles, and those of the references."""

from collections.abc import Mapping
from typing import Any

from veilrec.privacy.guarantee import sentence
from veilrec.report.page import number, render
from veilrec.screen import decimals, metric_name, table
from veilrec.training.summary import further_measures

_SHOWN = ("ndcg@10", "recall@10", "mrr@10", "coverage@10")
_TESTS = "p is that of a paired t-test of NDCG@10 against {best}, with Holm's correction for all pairs."


def series(result: Mapping[str, Any]) -> dict[str, list[float]]:
    """The figures that are known in every cycle."""
    ndcg, alpha = f"ndcg@{result['top']}", result["settings"]["alpha"]
    rows = [
        {
            metric_name(ndcg): cycle["accuracy"][ndcg],
            f"CVaR at {alpha}": cycle["health"]["cvar"][str(alpha)],
            "Mean risk": cycle["health"]["mean"],
            "RecGap": cycle["fairness"]["recgap"][ndcg],
            "Coverage": cycle["catalogue"]["coverage"],
            "Gini": cycle["catalogue"]["gini"],
            **{f"Share of {name}": own["list_share"] for name, own in cycle["providers"]["groups"].items()},
        }
        for cycle in result["cycles"]
    ]
    return {name: own for name in rows[0] if None not in (own := [row[name] for row in rows])}


def feedback_text(result: Mapping[str, Any]) -> str:
    heading = ["Cycle", *(str(cycle + 1) for cycle in range(len(result["cycles"])))]
    lines = table([heading, *([name, *map(number, own)] for name, own in series(result).items())])
    lines.append("These figures are exact, and outside the guarantee.")
    return "\n".join([*lines, f"Privacy of all cycles' models together: {sentence(result['privacy'])}"])


def feedback_page(result: Mapping[str, Any]) -> str:
    return render(
        "feedback.html.j2", result=result, series=series(result), privacy=sentence(result["privacy"])
    )


def comparison_text(result: Mapping[str, Any]) -> str:
    metrics = {name: found["metrics"] for name, found in result["references"].items()}
    spec = decimals(*(own["ndcg@10"] for own in metrics.values()), least=4)
    chances = {test["second"]: test["corrected_p"] for test in result["tests"]}
    rows = [["", *map(metric_name, _SHOWN), "p", "Seconds", "Chosen"]]
    for name, found in result["references"].items():
        figures = (number(metrics[name][key], spec) for key in _SHOWN)
        p = "<0.001" if chances.get(name, 1) < 0.001 else number(chances.get(name), ".3f")
        chosen = ", ".join(f"{setting} {value:g}" for setting, value in found["choices"].items())
        rows.append([name, *figures, p, number(found["seconds"], ".1f"), chosen])
    tests = [_TESTS.format(best=test["first"]) for test in result["tests"][:1]]
    skipped = [f"Skipped: {why}" for why in result["skipped"].values()]
    notes = ["Note: The data is synthetic."] if result["data"]["synthetic"] else []
    notes += [f"Note: {note}" for found in result["references"].values() for note in found["notes"]]
    return "\n".join([*table(rows), *tests, *further_measures(metrics), *skipped, *notes, result["privacy"]])
