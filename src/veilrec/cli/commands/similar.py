import sys
from pathlib import Path
from typing import Annotated

import typer

from veilrec.cli.parameters import RunFolder


def similar(
    run: RunFolder,
    item: Annotated[str, typer.Argument(help="An item's id.")],
    top: Annotated[int, typer.Option(help="Items to list.")] = 10,
    items: Annotated[
        Path | None, typer.Option(help="Table of item attributes. It may add new items.")
    ] = None,
) -> None:
    """List the items most like one item, as CSV."""
    from veilrec.api.recommend import similar as find
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(find(run, item, top=top, items=items)))
