from pathlib import Path
from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.parameters import Config, Data, Quiet, with_options
from veilrec.simulations.auditing.options import FeedbackSettings


@with_options(FeedbackSettings, without=("max_cvar", "max_recgap", "gate_share"))
def feedback(
    data: Data,
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="The folder for feedback.json and report.html.")
    ],
    config: Config = None,
    quiet: Quiet = False,
    **settings: Any,
) -> None:
    """Retrain again and again on users who take every recommendation, and follow bias and risk.

    For example: veilrec feedback synthetic --sums direct --out loop
    """
    from veilrec.report.feedback import feedback_text

    print(feedback_text(veilrec.feedback(data, out, config=config, quiet=quiet, **settings)))
    print(f"Stored in {out}")
