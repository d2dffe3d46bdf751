"""Commands that make a federation and keep its enrolment."""

from pathlib import Path
from typing import Annotated, Any

import typer

from veilrec.cli.parameters import Config, with_options
from veilrec.federation.options import MAX_USERS_EACH
from veilrec.options import parse
from veilrec.server.operations.settings import FoundingSettings

_PANEL = "Set up"
commands = typer.Typer()

Federation = Annotated[Path, typer.Argument(help="The folder that init made.")]
Names = Annotated[list[str], typer.Argument(help="Names of nodes.")]


@commands.command(rich_help_panel=_PANEL)
@with_options(FoundingSettings)
def init(
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    items: Annotated[Path, typer.Option(help="The public catalogue: a table with one row for each item.")],
    config: Config = None,
    **settings: Any,
) -> None:
    """Make the federation file, and a folder with its own keys for each party."""
    from veilrec.cli.deployment import founding

    founding.init(folder, items, parse(FoundingSettings, settings, config))
    print(founding.summary(folder))


@commands.command(rich_help_panel=_PANEL)
def keys(
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    address: Annotated[str, typer.Option(help="HOST:PORT at which the server will reach this party.")],
) -> None:
    """Make a helper's or key holder's own keys, so that the server's operator never sees them."""
    from veilrec.federation.keys import CARD, new_aggregator

    new_aggregator(folder, address)
    print(f"Send {folder / CARD} to whoever runs init, and keep the rest secret.")


@commands.command(rich_help_panel=_PANEL)
def enrol(
    folder: Federation,
    names: Names,
    users: Annotated[int, typer.Option(min=1, max=MAX_USERS_EACH, help="Users on each node.")] = 1,
) -> None:
    """Enrol more nodes, each with a folder of its name."""
    from veilrec.federation import founding
    from veilrec.federation.enrolment import ENROLMENT

    founding.enrol(folder, names, users)
    print(f"Enrolled. Send {folder / ENROLMENT} to any aggregator whose folder is elsewhere.")


@commands.command(rich_help_panel=_PANEL)
def revoke(folder: Federation, names: Names) -> None:
    """Stop accepting nodes."""
    from veilrec.federation import founding
    from veilrec.federation.enrolment import ENROLMENT

    founding.revoke(folder, names)
    print(f"Revoked. Send {folder / ENROLMENT} to any aggregator whose folder is elsewhere.")
