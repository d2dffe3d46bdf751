import sys
from pathlib import Path
from typing import Annotated

import typer

from veilrec.cli.parameters import RunFolder


def factors(
    run: RunFolder,
    count: Annotated[int, typer.Option(help="Factors to show, strongest first.")] = 5,
    top: Annotated[int, typer.Option(help="Items at each end of a factor.")] = 5,
    items: Annotated[Path | None, typer.Option(help="Table of item attributes, for titles.")] = None,
) -> None:
    """Show what a model has learned: the items at both ends of its strongest factors, as CSV."""
    from veilrec.api.recommend import factors as find
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(find(run, count=count, top=top, items=items)))
