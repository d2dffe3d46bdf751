"""Commands with which a device's owner uses and controls their own data."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veilrec.cli.commands.deploy.party import Party, open_home
from veilrec.cli.parameters import with_options
from veilrec.client.options import RecommendOptions
from veilrec.data.options import ITEM_TABLE_SETTINGS, DataOptions
from veilrec.errors import SettingsError
from veilrec.options import parse

if TYPE_CHECKING:
    from veilrec.client.device.store import Store

_PANEL = "On a device"
commands = typer.Typer()


def _store(folder: Path) -> "Store":
    from veilrec.client.device.store import Store

    return Store(open_home(folder, "client"))


@commands.command(rich_help_panel=_PANEL)
@with_options(DataOptions, without=("k_core", "split", "holdout", "items"))
def add(
    folder: Party,
    history: Annotated[Path | None, typer.Argument(help="A file of interactions.")] = None,
    item: Annotated[list[str] | None, typer.Option(help="An item's id. Repeat it for more.")] = None,
    attribute: Annotated[list[str] | None, typer.Option(help="NAME=VALUE, such as gender=F.")] = None,
    **options: Any,
) -> None:
    """Add interactions or attributes to the local history."""
    from veilrec.cli.deployment import device

    print(device.add(_store(folder), history, item or [], attribute or [], parse(DataOptions, options)))


@commands.command(rich_help_panel=_PANEL)
@with_options(RecommendOptions, without=DataOptions.model_fields.keys() - ITEM_TABLE_SETTINGS)
def recommend(folder: Party, **options: Any) -> None:
    """Print lists as CSV, from the last model and the local history. It works offline."""
    from veilrec.cli.deployment import device
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(device.recommend(_store(folder), parse(RecommendOptions, options))))


@commands.command(rich_help_panel=_PANEL)
def export(folder: Party) -> None:
    """Print the local history and attributes as CSV."""
    from veilrec.cli.deployment import device
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(device.export(_store(folder).dataset())))


@commands.command(rich_help_panel=_PANEL)
def erase(
    folder: Party,
    user: Annotated[str | None, typer.Option(help="Erase this user of the node only.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Erase every user of the node.")] = False,
) -> None:
    """Delete local histories and attributes for good. The ledger is kept."""
    if everything == (user is not None):
        raise SettingsError("say what to erase: --all, or --user with one user's id")
    _store(folder).erase(user)
    print("Erased. The budget already spent stays spent.")


@commands.command(rich_help_panel=_PANEL)
def withdraw(folder: Party) -> None:
    """Stop taking part. A running client sends no further report, and exits."""
    _store(folder).withdraw()
    print("Withdrawn. The local history and model are kept; see erase.")


@commands.command(rich_help_panel=_PANEL)
def rejoin(folder: Party) -> None:
    """Undo withdraw, with the ledger as it was."""
    _store(folder).rejoin()
    print("The client can be started again.")
