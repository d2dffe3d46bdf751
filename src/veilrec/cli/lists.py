"""Commands that use a model."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.parameters import OverwriteOut, Quiet, RunFolder, with_options
from veilrec.client.options import RecommendOptions
from veilrec.data.options import ITEM_TABLE_SETTINGS, DataOptions


@with_options(
    RecommendOptions,
    without=("k_core", "split", "holdout", "listed_only"),
    overwrite=OverwriteOut,
    quiet=Quiet,
)
def recommend(
    run: RunFolder,
    history: Annotated[Path | None, typer.Option(help="Interactions of one user or many.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A .csv or .parquet file. Default: CSV on the screen.")
    ] = None,
    attribute: Annotated[
        list[str] | None, typer.Option(help="NAME=VALUE, such as gender=F, for an adversarial Mult-VAE.")
    ] = None,
    **options: Any,
) -> None:
    """Make each user's list from a run's model and their history."""
    lists = veilrec.recommend(run, history, attribute=attribute or (), out=out, **options)
    if out:
        print(f"Wrote {len(lists):,} recommendations to {out}")
    else:
        _print_csv(lists)


@with_options(DataOptions, without=DataOptions.model_fields.keys() - ITEM_TABLE_SETTINGS)
def similar(
    run: RunFolder,
    item: Annotated[str, typer.Argument(help="An item's id or title.")],
    top: Annotated[int, typer.Option(help="Items to list.")] = 10,
    **options: Any,
) -> None:
    """List the items most like one item, as CSV."""
    _print_csv(veilrec.similar(run, item, top=top, **options))


@with_options(DataOptions, without=DataOptions.model_fields.keys() - ITEM_TABLE_SETTINGS)
def factors(
    run: RunFolder,
    count: Annotated[int, typer.Option(help="Factors to show, strongest first.")] = 5,
    top: Annotated[int, typer.Option(help="Items at each end of a factor.")] = 5,
    **options: Any,
) -> None:
    """Show what a model has learned: the items at both ends of its strongest factors, as CSV."""
    _print_csv(veilrec.factors(run, count=count, top=top, **options))


def _print_csv(frame: Any) -> None:
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(frame))
