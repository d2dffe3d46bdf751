import json
from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.parameters import with_options
from veilrec.simulations.planning.options import PLANNED
from veilrec.simulations.settings import Settings


@with_options(Settings, without=Settings.model_fields.keys() - PLANNED)
def plan(
    users: Annotated[int, typer.Option(help="People who take part.")],
    items: Annotated[int, typer.Option(help="Items in the catalogue.")],
    history_length: Annotated[float, typer.Option(help="Items that a typical user has.")] = 50,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **settings: Any,
) -> None:
    """Show the noise, rounds and bytes per client that training would need."""
    from veilrec.simulations.planning.forecast import forecast_text

    planned = veilrec.plan(users, items, history_length=history_length, **settings)
    print(json.dumps(planned, indent=1) if as_json else forecast_text(planned))
