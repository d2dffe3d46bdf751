from typing import Any

import typer

import veilrec
from veilrec.cli.parameters import LIMIT_NOT_MET, Config, Data, Out, Overwrite, Quiet, with_options
from veilrec.simulations.settings import Settings


@with_options(Settings)
def train(
    data: Data,
    out: Out,
    config: Config = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    **settings: Any,
) -> None:
    """Train a model in a simulated federation, with each user as a client."""
    from veilrec.runs.summary import held_back

    run = veilrec.train(data, out, config=config, overwrite=overwrite, quiet=quiet, **settings)
    print(run)
    print(f"Stored in {out}")
    if held_back(run.result):
        raise typer.Exit(LIMIT_NOT_MET)
