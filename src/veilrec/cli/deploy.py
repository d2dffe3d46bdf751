"""Commands that set up and run a real federation."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veilrec.cli.parameters import LIMIT_NOT_MET, Config, Out, RunFolder, with_options
from veilrec.client.options import RecommendOptions
from veilrec.data.options import ITEM_TABLE_SETTINGS, DataOptions
from veilrec.errors import SettingsError
from veilrec.options import parse
from veilrec.protocol.options import MAX_USERS_EACH, JobOptions
from veilrec.server.options import AuditJob, FoundingSettings

if TYPE_CHECKING:
    from veilrec.protocol.folder import PartyFolder

Party = Annotated[Path, typer.Argument(help="This party's folder.")]


def open_folder(folder: Path, *roles: str) -> "PartyFolder":
    from veilrec.protocol.folder import PartyFolder

    return PartyFolder(folder, *roles)


_SET_UP = "Set up"
commands = typer.Typer(help="Run a real federation: a server, its helpers and devices.", no_args_is_help=True)

Federation = Annotated[Path, typer.Argument(help="The folder that init made.")]
Names = Annotated[list[str], typer.Argument(help="Names of nodes.")]


@commands.command(rich_help_panel=_SET_UP)
@with_options(FoundingSettings)
def init(
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    items: Annotated[Path, typer.Option(help="The public catalogue: a table with one row for each item.")],
    config: Config = None,
    **settings: Any,
) -> None:
    """Make the federation file, and a folder with its own keys for each party."""
    from veilrec.api import deploy as founding

    founding.init(folder, items, parse(FoundingSettings, settings, config))
    print(founding.summary(folder))


@commands.command(rich_help_panel=_SET_UP)
def keys(
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    address: Annotated[str, typer.Option(help="HOST:PORT at which the server will reach this party.")],
) -> None:
    """Make a helper's or key holder's own keys, so that the server's operator never sees them."""
    from veilrec.protocol.keys import CARD, new_aggregator

    new_aggregator(folder, address)
    print(f"Send {folder / CARD} to whoever runs init, and keep the rest secret.")


@commands.command(rich_help_panel=_SET_UP)
def enrol(
    folder: Federation,
    names: Names,
    users: Annotated[int, typer.Option(min=1, max=MAX_USERS_EACH, help="Users on each node.")] = 1,
) -> None:
    """Enrol more nodes, each with a folder of its name."""
    from veilrec.protocol.keys import ENROLMENT
    from veilrec.server import founding

    founding.enrol(folder, names, users)
    print(f"Enrolled. Send {folder / ENROLMENT} to any aggregator whose folder is elsewhere.")


@commands.command(rich_help_panel=_SET_UP)
def revoke(folder: Federation, names: Names) -> None:
    """Stop accepting nodes."""
    from veilrec.protocol.keys import ENROLMENT
    from veilrec.server import founding

    founding.revoke(folder, names)
    print(f"Revoked. Send {folder / ENROLMENT} to any aggregator whose folder is elsewhere.")


_RUN = "Run"

Listen = Annotated[str | None, typer.Option(help="HOST:PORT. Default: the address in the federation file.")]


@commands.command(rich_help_panel=_RUN)
@with_options(JobOptions)
def server(
    folder: Party,
    out: Out,
    epsilon: Annotated[
        float | None, typer.Option(help="Spend less than the federation allows a run.")
    ] = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="Keep serving the model to devices that come later.")
    ] = False,
    **options: Any,
) -> None:
    """Train once and send the model to the devices. Another --out trains again, on the same ledgers."""
    from veilrec.server.jobs import train

    print(train(open_folder(folder, "server"), out, parse(JobOptions, options), epsilon, stay=stay))
    print(f"Stored in {out}")


@commands.command(rich_help_panel=_RUN)
def helper(folder: Party, listen: Listen = None) -> None:
    """Verify and sum the other share of each report, and add noise."""
    from veilrec.aggregators.rpc import run_service

    run_service(open_folder(folder, "helper"), listen)


@commands.command(rich_help_panel=_RUN)
def key_holder(folder: Party, listen: Listen = None) -> None:
    """Decrypt each round's sum once, and add noise."""
    from veilrec.aggregators.rpc import run_service

    run_service(open_folder(folder, "key-holder"), listen)


@commands.command(rich_help_panel=_RUN)
def client(
    folder: Party,
    server: Annotated[
        str | None, typer.Option(help="Reach the server here, not at its pinned address.")
    ] = None,
) -> None:
    """Answer the server's rounds from the local history, within this device's own limits."""
    from veilrec.client.node import Device

    Device(open_folder(folder, "client")).run(server)


@commands.command(rich_help_panel=_RUN)
@with_options(AuditJob)
def audit(
    folder: Party,
    run: RunFolder,
    epsilon: Annotated[float, typer.Option(help="What the audit spends of the federation's budget.")],
    **options: Any,
) -> None:
    """As the server, audit a run's model privately on the devices, and write a report."""
    from veilrec.report.audit import audit_page, verdict
    from veilrec.server import audit as work
    from veilrec.training.run import AUDIT, REPORT

    audited, found = work.audit(
        open_folder(folder, "server"), run, parse(AuditJob, options | {"epsilon": epsilon}), audit_page
    )
    print(verdict(audited.result, found))
    print(f"Wrote {run / AUDIT} and {run / REPORT}")
    if not found["limits"]["passed"]:
        raise typer.Exit(LIMIT_NOT_MET)


@commands.command(rich_help_panel=_RUN)
def status(
    folder: Party, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show any party's budget spent, rounds and refusals."""
    from veilrec.api import deploy as work

    found = work.status(open_folder(folder))
    print(json.dumps(found, indent=1) if as_json else work.status_text(found))


@commands.command(rich_help_panel=_RUN)
def health(folder: Party, listen: Listen = None) -> None:
    """Exit with 0 if this party is running and reachable."""
    from veilrec.api.deploy import check_health

    check_health(open_folder(folder), listen)
    print("healthy")


if TYPE_CHECKING:
    from veilrec.client.store import Store

_ON_A_DEVICE = "On a device"


def _store(folder: Path) -> "Store":
    from veilrec.client.store import Store

    return Store(open_folder(folder, "client"))


@commands.command(rich_help_panel=_ON_A_DEVICE)
@with_options(DataOptions, without=("k_core", "split", "holdout", "items"))
def add(
    folder: Party,
    history: Annotated[Path | None, typer.Argument(help="A file of interactions.")] = None,
    item: Annotated[list[str] | None, typer.Option(help="An item's id. Repeat it for more.")] = None,
    attribute: Annotated[list[str] | None, typer.Option(help="NAME=VALUE, such as gender=F.")] = None,
    **options: Any,
) -> None:
    """Add interactions or attributes to the local history."""
    from veilrec.api import device

    print(device.add(_store(folder), history, item or [], attribute or [], parse(DataOptions, options)))


@commands.command(rich_help_panel=_ON_A_DEVICE)
@with_options(RecommendOptions, without=DataOptions.model_fields.keys() - ITEM_TABLE_SETTINGS)
def recommend(folder: Party, **options: Any) -> None:
    """Print lists as CSV, from the last model and the local history. It works offline."""
    from veilrec.api import device
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(device.recommend(_store(folder), parse(RecommendOptions, options))))


@commands.command(rich_help_panel=_ON_A_DEVICE)
def export(folder: Party) -> None:
    """Print the local history and attributes as CSV."""
    from veilrec.api import device
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(device.export(_store(folder).dataset())))


@commands.command(rich_help_panel=_ON_A_DEVICE)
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


@commands.command(rich_help_panel=_ON_A_DEVICE)
def withdraw(folder: Party) -> None:
    """Stop taking part. A running client sends no further report, and exits."""
    _store(folder).withdraw()
    print("Withdrawn. The local history and model are kept; see erase.")


@commands.command(rich_help_panel=_ON_A_DEVICE)
def rejoin(folder: Party) -> None:
    """Undo withdraw, with the ledger as it was."""
    _store(folder).rejoin()
    print("The client can be started again.")
