import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.output import check_list_file
from veilrec.cli.parameters import OverwriteOut, Quiet, RunFolder, with_options
from veilrec.client.options import RecommendOptions


@with_options(RecommendOptions, without=("k_core", "split", "holdout", "listed_only"))
def recommend(
    run: RunFolder,
    history: Annotated[Path | None, typer.Option(help="Interactions of one user or many.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A .csv or .parquet file. Default: CSV on the screen.")
    ] = None,
    attribute: Annotated[
        list[str] | None, typer.Option(help="NAME=VALUE, such as gender=F, for an adversarial Mult-VAE.")
    ] = None,
    overwrite: OverwriteOut = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Make each user's list from a run's model and their history."""
    from veilrec.client.lists import csv_text, write_frame

    if out:
        check_list_file(out, [history, *options.values()], overwrite=overwrite)
    lists = veilrec.recommend(run, history, attribute=attribute or (), quiet=quiet, **options)
    if out:
        write_frame(lists, out)
        print(f"Wrote {len(lists):,} recommendations to {out}")
    else:
        sys.stdout.write(csv_text(lists))
