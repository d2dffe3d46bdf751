"""Commands that change a federation or keep a party safe. They are part of `veilrec deploy`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from veilrec.api import deploy
from veilrec.cli.deploy import Folder
from veilrec.cli.deploy import commands as commands
from veilrec.cli.parameters import with_options
from veilrec.data.options import CatalogueOptions

_command = commands.command(rich_help_panel="Change")

Server = Annotated[Path, typer.Argument(help="The server's folder.")]
Abandon = Annotated[bool, typer.Option("--abandon", help="Give up an unfinished job.")]
Address = Annotated[str | None, typer.Option(help="HOST:PORT, if this party moves.")]


@_command
@with_options(CatalogueOptions)
def catalogue(
    folder: Server,
    items: Annotated[Path, typer.Argument(help="The whole catalogue. Items that it lacks are retired.")],
    risk: Annotated[Path | None, typer.Option(help="A table of risk scores for its items.")] = None,
    abandon: Abandon = False,
    **options: Any,
) -> None:
    """Sign a new version of the catalogue. Helpers and devices fetch it themselves."""
    print(deploy.catalogue(folder, items, risk=risk, abandon=abandon, **options))


@_command
def tokens(
    folder: Server, count: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many.")] = 1
) -> None:
    """Print tokens that each let one device join."""
    print("\n".join(deploy.tokens(folder, count)))


@_command
def rotate(folder: Folder, address: Address = None) -> None:
    """Make new keys for a device, a helper or a key holder."""
    card = deploy.rotate(folder, address=address)
    print(f"Send {card} to the server's operator, for `veilrec deploy propose`." if card else "Rotated.")


@_command
def propose(
    folder: Server,
    out: Annotated[Path, typer.Option(help="The file that each aggregator then accepts.")],
    card: Annotated[Path | None, typer.Option(help="An aggregator's new card.")] = None,
    replaces: Annotated[
        str | None, typer.Option(help="The address of the aggregator that it replaces.")
    ] = None,
    address: Address = None,
    abandon: Abandon = False,
) -> None:
    """Propose new keys for the server, and with --card for one helper or the key holder."""
    print(deploy.propose(folder, out, card=card, replaces=replaces, address=address, abandon=abandon))


@_command
def accept(
    folder: Folder,
    file: Annotated[Path, typer.Argument(help="A proposal, or another party's updates.json.")],
    successor: Annotated[
        Path | None, typer.Option(help="The card to which this party hands its place, as its owner gave it.")
    ] = None,
    lost: Annotated[
        bool, typer.Option("--lost", help="Do without a lost party's signature, and trust every key in FILE.")
    ] = False,
) -> None:
    """Sign a proposal, and take it once all have signed."""
    print(deploy.accept(folder, file, successor=successor, lost=lost))


@_command
def backup(folder: Folder, out: Annotated[Path, typer.Option(help="The file to write.")]) -> None:
    """Write a copy of a party's folder that is safe to restore at any age."""
    deploy.backup(folder, out)
    print(f"Wrote {out}. Keep it secret, and make a new one after each change of keys.")


@_command
def restore(
    folder: Folder,
    file: Annotated[
        Path | None, typer.Argument(help="A backup. Without it, FOLDER is an old copy to make safe.")
    ] = None,
) -> None:
    """Bring a party back, so that it cannot answer a round or spend a budget twice."""
    print(deploy.restore(folder, file))
