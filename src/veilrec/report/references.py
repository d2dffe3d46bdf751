"""A comparison of references, as text."""

from collections.abc import Mapping
from typing import Any

from veilrec.report.page import metric_name, number
from veilrec.screen import table

_SHOWN = ("ndcg@10", "recall@10", "coverage@10")


def comparison_text(result: Mapping[str, Any]) -> str:
    rows = [["", *map(metric_name, _SHOWN), "Seconds", "Chosen"]]
    for name, found in result["references"].items():
        figures = (number(found["metrics"][key], ".4f") for key in _SHOWN)
        chosen = ", ".join(f"{setting} {value:g}" for setting, value in found["choices"].items())
        rows.append([name, *figures, number(found["seconds"], ".1f"), chosen])
    skipped = [f"Skipped: {why}" for why in result["skipped"].values()]
    notes = ["Note: The data is synthetic."] if result["data"]["synthetic"] else []
    return "\n".join([*table(rows), *skipped, *notes, result["privacy"]])
