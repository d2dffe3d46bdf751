import sys
from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.parameters import RunFolder, with_options
from veilrec.data.options import ITEM_TABLE_SETTINGS, DataOptions


@with_options(DataOptions, without=DataOptions.model_fields.keys() - ITEM_TABLE_SETTINGS)
def factors(
    run: RunFolder,
    count: Annotated[int, typer.Option(help="Factors to show, strongest first.")] = 5,
    top: Annotated[int, typer.Option(help="Items at each end of a factor.")] = 5,
    **options: Any,
) -> None:
    """Show what a model has learned: the items at both ends of its strongest factors, as CSV."""
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(veilrec.factors(run, count=count, top=top, **options)))
