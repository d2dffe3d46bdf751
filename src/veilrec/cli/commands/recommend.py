import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.parameters import Quiet, RunFolder, with_options
from veilrec.client.options import RecommendOptions
from veilrec.errors import SettingsError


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
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Make each user's list from a run's model and their history."""
    from veilrec.client.lists import csv_text, write_frame

    tables = {name: options.get(name) for name in ("items", "users")}
    inputs = {"history": history, "risk scores": options.get("risk"), **tables}
    for name, path in inputs.items():
        if out and path and out.exists() and Path(path).exists() and out.samefile(path):
            raise SettingsError(f"--out would replace the {name} in {path}; choose another file")
    lists = veilrec.recommend(run, history, attribute=attribute or (), quiet=quiet, **options)
    if out:
        write_frame(lists, out)
        print(f"Wrote {len(lists):,} recommendations to {out}")
    else:
        sys.stdout.write(csv_text(lists))
