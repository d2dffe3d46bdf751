"""The report of an audit, which doubles as the model card."""

from typing import Any

from rich.filesize import decimal

from veilrec.evaluation.figures import with_intervals
from veilrec.report.page import render
from veilrec.report.verdict import verdict


def audit_page(result: dict[str, Any], audit: dict[str, Any]) -> str:
    """From the contents of `result.json` and `audit.json`.

    Of the result's exact figures it shows only an attack's, so that a private audit's page can be published.
    """
    return render(
        "audit.html.j2",
        result=result,
        audit=with_intervals(audit, audit["intervals"]),
        plain=audit,
        verdict=verdict(result, audit),
        size=decimal,
    )
