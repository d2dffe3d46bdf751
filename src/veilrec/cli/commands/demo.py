import tempfile
from pathlib import Path
from typing import Annotated

import typer

import veilrec
from veilrec.cli.parameters import Overwrite, Quiet

_DATA = "synthetic:users=3000,items=400,rows=120000"


def demo(
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: a new temporary one.")] = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Train privately on built-in synthetic data, offline, and recommend for one new user."""
    out = out or Path(tempfile.mkdtemp(prefix="veilrec-demo-"))
    run = veilrec.train(_DATA, out, overwrite=overwrite, quiet=quiet)
    print(run)
    liked = [run.catalogue.ids[item] for item in run.model.popularity.argsort()[::-1][5:8]]
    print(f"For a new user who has items {', '.join(liked)}:")
    for rank, title in veilrec.recommend(run, liked, top=5).select("rank", "title").rows():
        print(f"  {rank}. {title}")
    print(f"Stored in {out}")
