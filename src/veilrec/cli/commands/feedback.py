from pathlib import Path
from typing import Annotated, Any

import typer

from veilrec.cli.parameters import Config, Data, Quiet, with_options
from veilrec.simulations.audit_settings import FeedbackSettings


@with_options(FeedbackSettings, without=("max_cvar", "max_recgap", "gate_share"))
def feedback(
    data: Data,
    out: Annotated[Path, typer.Option(help="The folder for feedback.json and report.html.")],
    config: Config = None,
    quiet: Quiet = False,
    **settings: Any,
) -> None:
    """Simulate users who take every recommendation, and follow exposure and CVaR over retraining."""
    from veilrec.api.audit import feedback as simulate
    from veilrec.report.feedback import feedback_text

    print(feedback_text(simulate(data, out, config=config, quiet=quiet, **settings)))
    print(f"Stored in {out}")
