"""`veilrec.audit` and the feedback loop."""

from pathlib import Path
from typing import Any

from veilrec.api.recommend import load
from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.runs.run import Run
from veilrec.simulations.auditing.feedback import feedback_loop
from veilrec.simulations.auditing.options import AuditSettings, FeedbackSettings
from veilrec.simulations.auditing.running import audit_run


def audit(
    run: Run | str | Path,
    history: Any,
    test: Any = None,
    *,
    config: str | Path | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Whom a model serves badly and whom it exposes to harm, as the contents of `audit.json`.

    `history` and `test` are files, data frames or sparse matrices. `options` are those of `veilrec audit`,
    such as `group="gender"`. The figures are exact, and outside the guarantee, unless `epsilon` is given.
    With no `test`, the data that the run was trained on is scored on the rows that training held out.
    A stored run gets `audit.json` and `report.html`, or `exact-audit.json` and `exact-report.html` if those
    hold a private audit and this one is exact. A broken limit shows in `["limits"]["passed"]`.
    """
    settings = parse(AuditSettings, options, config)
    with Progress(quiet) as progress:
        return audit_run(load(run), history, test, settings, progress)


def feedback(
    data: Any,
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train, let every user take their list, and repeat. `out` gets `feedback.json` and `report.html`."""
    parsed = parse(FeedbackSettings, settings, config)
    with Progress(quiet) as progress:
        return feedback_loop(data, None if out is None else Path(out), parsed, progress)
