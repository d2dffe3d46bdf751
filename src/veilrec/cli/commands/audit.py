from pathlib import Path
from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.parameters import LIMIT_NOT_MET, Config, Quiet, RunFolder, with_options
from veilrec.simulations.auditing.options import AuditSettings


@with_options(AuditSettings, without=("k_core", "split", "holdout", "listed_only"))
def audit(
    run: RunFolder,
    history: Annotated[str, typer.Option(help="The users' interactions, as the model would see them.")],
    test: Annotated[
        Path | None,
        typer.Option(help="Their test rows. Default: those that training held out."),
    ] = None,
    config: Config = None,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Measure whom a run's model serves badly or exposes to harm, and write a report."""
    from veilrec.report.verdict import verdict
    from veilrec.runs.run import AUDITS
    from veilrec.simulations.auditing.record import audit_file

    opened = veilrec.load(run)
    found = veilrec.audit(opened, history, test, config=config, quiet=quiet, **options)
    print(verdict(opened.result, found), *(f"  Note: {note}" for note in found["notes"]), sep="\n")
    file = audit_file(run, found)
    print(f"Wrote {file} and {run / AUDITS[file.name]}")
    if not found["limits"]["passed"]:
        raise typer.Exit(LIMIT_NOT_MET)
