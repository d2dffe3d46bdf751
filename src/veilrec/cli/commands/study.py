from pathlib import Path
from typing import Annotated

import typer

import veilrec
from veilrec.cli.parameters import Quiet
from veilrec.errors import SettingsError, VeilrecError


def study(
    design: Annotated[Path, typer.Argument(metavar="STUDY", help="The study's TOML file.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="The folder for results. Its finished cells are kept."),
    ] = None,
    data: Annotated[str | None, typer.Option(help="Use this data in place of the study's.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and list the cells, and run none.")
    ] = False,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Cells at a time. Default: one a core.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Run the cells on this Ray cluster.")
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Sweep settings over seeds, and write tables, figures and a page.

    STUDY names the data, and lists the values to try under its sweep table, such as epsilon = [1, 4].
    A cell is one combination of settings with one seed.
    """
    from veilrec.runs.run import REPORT

    if out is None and not dry_run:
        raise SettingsError("name a folder for the results with --out, or pass --dry-run")
    result = veilrec.study(design, out, data=data, dry_run=dry_run, workers=workers, ray=ray, quiet=quiet)
    print(result)
    if out and not dry_run:
        print(f"Open {out / REPORT}", flush=True)
    if result.failures:
        raise VeilrecError(f"cells that failed: {len(result.failures):,}; the same command tries them again")
