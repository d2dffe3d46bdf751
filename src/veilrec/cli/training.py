"""Commands that make and publish a model."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.parameters import (
    Config,
    Data,
    Out,
    Overwrite,
    OverwriteOut,
    PerUser,
    Quiet,
    RunFolder,
    show_run,
    with_options,
)
from veilrec.data.options import TableOptions
from veilrec.simulations.options import Settings, TrainSettings
from veilrec.training.options import PLANNED


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The run folder. Default: a new temporary one.")
    ] = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
) -> None:
    """Try it in seconds, offline: train on synthetic data, recommend, and write a report."""
    from veilrec.report.audit import verdict
    from veilrec.training.run import REPORT

    run, audit, liked, lists = veilrec.demo(out, overwrite=overwrite, quiet=quiet)
    print(run)
    print(f"For a new user who has items {', '.join(liked)}:")
    for rank, title, because in lists.select("rank", "title", "because").rows():
        print(f"  {rank}. {title} ({because})")
    print(verdict(run.result, audit))
    print(f"Stored in {run.path}. Open {Path(str(run.path), REPORT)}")


@with_options(Settings, without=Settings.model_fields.keys() - PLANNED)
def plan(
    users: Annotated[int, typer.Option(help="People who take part.")],
    items: Annotated[int, typer.Option(help="Items in the catalogue.")],
    history_length: Annotated[float, typer.Option(help="Items that a typical user has.")] = 50,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **settings: Any,
) -> None:
    """Show the noise, rounds and bytes per client that training would need."""
    from veilrec.training.planning import forecast_text

    planned = veilrec.plan(users, items, history_length=history_length, **settings)
    print(json.dumps(planned, indent=1) if as_json else forecast_text(dict(planned)))


@with_options(TrainSettings, per_user=PerUser, config=Config, overwrite=Overwrite, quiet=Quiet)
def train(data: Data, out: Out, **settings: Any) -> None:
    """Train a private model in a simulated federation, with each user as a client.

    For example: veilrec train ratings.csv --epsilon 4 --out run
    """
    show_run(veilrec.train(data, out, **settings))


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


@with_options(TableOptions, overwrite=OverwriteOut, quiet=Quiet)
def embed(
    items: Annotated[
        Path, typer.Argument(help="An item table, or a folder of pictures that are named by id, as 42.jpg.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv or .parquet file, for --item-vectors.")],
    model: Annotated[
        str | None,
        typer.Option(
            help="A model's folder, or its name on the Hugging Face hub, from which it is then downloaded. "
            "Default: all-MiniLM-L6-v2 for text, and DINOv2-small for pictures."
        ),
    ] = None,
    column: Annotated[
        list[str] | None, typer.Option(help="A column to read. Default: all that hold words.")
    ] = None,
    **options: Any,
) -> None:
    """Turn items' text or pictures into vectors, with a pretrained model."""
    table = veilrec.embed(items, out, model=model, columns=column or (), **options)
    print(f"Wrote {len(table):,} vectors of {table.width - 1:,} numbers to {out}")
