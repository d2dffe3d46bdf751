from pathlib import Path
from typing import Annotated

import typer

import veilrec
from veilrec.cli.parameters import OverwriteOut, RunFolder


def export(
    run: RunFolder,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The folder to publish.")],
    public_catalogue: Annotated[
        bool,
        typer.Option("--public-catalogue", help="Declare public the items that the run took from its data."),
    ] = False,
    not_private: Annotated[
        bool, typer.Option("--not-private", help="Export a run that is not private, with a warning.")
    ] = False,
    overwrite: OverwriteOut = False,
) -> None:
    """Write only what the guarantee covers: the model, its items and its epsilon.

    For example: veilrec export run --out published
    """
    print(
        veilrec.export(
            run, out, public_catalogue=public_catalogue, not_private=not_private, overwrite=overwrite
        )
    )
    print(f"Exported to {out}")
