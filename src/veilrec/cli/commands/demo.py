import tempfile
from pathlib import Path
from typing import Annotated

import typer

import veilrec
from veilrec.cli.parameters import Overwrite, Quiet

_DATA = "synthetic:users=3000,items=400,rows=120000"


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The run folder. Default: a new temporary one.")
    ] = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Try it in seconds, offline: train on synthetic data, recommend, and write a report."""
    from veilrec.progress import Progress
    from veilrec.report.verdict import verdict
    from veilrec.runs.run import REPORT
    from veilrec.simulations.auditing.options import AuditSettings
    from veilrec.simulations.auditing.running import audit_split
    from veilrec.simulations.experiment import experiment
    from veilrec.simulations.settings import Settings

    out = out or Path(tempfile.mkdtemp(prefix="veilrec-demo-"))
    with Progress(quiet) as progress:
        # The audit needs the test items, and a stored run holds none.
        with experiment(_DATA, out, Settings(), progress, overwrite=overwrite) as begun:
            run = begun.finish(begun.run(progress))
        audit = audit_split(run, begun.split, AuditSettings(), progress, scored="run")
    print(run)
    liked = [run.catalogue.ids[item] for item in run.model.popularity.argsort()[::-1][5:8]]
    print(f"For a new user who has items {', '.join(liked)}:")
    lists = veilrec.recommend(run, liked, top=5, explain=True)
    for rank, title, because in lists.select("rank", "title", "because").rows():
        print(f"  {rank}. {title} ({because})")
    print(verdict(run.result, audit))
    print(f"Stored in {out}. Open {out / REPORT}")
