import sys
from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.parameters import RunFolder, with_options
from veilrec.data.options import ITEM_TABLE_SETTINGS, DataOptions


@with_options(DataOptions, without=DataOptions.model_fields.keys() - ITEM_TABLE_SETTINGS)
def similar(
    run: RunFolder,
    item: Annotated[str, typer.Argument(help="An item's id.")],
    top: Annotated[int, typer.Option(help="Items to list.")] = 10,
    **options: Any,
) -> None:
    """List the items most like one item, as CSV."""
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(veilrec.similar(run, item, top=top, **options)))
