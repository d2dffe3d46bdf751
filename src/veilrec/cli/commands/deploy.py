import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veilrec.cli.commands.audit import LIMIT_NOT_MET
from veilrec.cli.parameters import Config, Out, RunFolder, with_options
from veilrec.client.options import RecommendOptions
from veilrec.data.options import DataOptions
from veilrec.errors import SettingsError
from veilrec.federation.options import MAX_USERS_EACH, JobOptions
from veilrec.options import parse
from veilrec.server.operations.settings import AuditJob, FoundingSettings

if TYPE_CHECKING:
    from veilrec.client.device.store import Store
    from veilrec.federation.home import Home

deploy = typer.Typer(help="Run a real federation: a server, its helpers and devices.", no_args_is_help=True)

Federation = Annotated[Path, typer.Argument(help="The folder that init made.")]
Party = Annotated[Path, typer.Argument(help="This party's folder.")]
Names = Annotated[list[str], typer.Argument(help="Names of nodes.")]
Listen = Annotated[str | None, typer.Option(help="HOST:PORT. Default: the address in the federation file.")]

_SET_UP, _RUN, _DEVICE = "Set up", "Run", "On a device"


def _home(folder: Path, *roles: str) -> "Home":
    from veilrec.federation.home import Home

    return Home(folder, *roles)


def _store(folder: Path) -> "Store":
    from veilrec.client.device.store import Store

    return Store(_home(folder, "client"))


@deploy.command(rich_help_panel=_SET_UP)
@with_options(FoundingSettings)
def init(
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    items: Annotated[Path, typer.Option(help="The public catalogue: a table with one row for each item.")],
    config: Config = None,
    **settings: Any,
) -> None:
    """Make the federation file, and a folder with its own keys for each party."""
    from veilrec.cli.deployment import founding

    federation = founding.init(folder, items, parse(FoundingSettings, settings, config))
    print(f"Made {folder} for {len(federation.items):,} items. Give each party its own folder, and no other.")
    print(f"Fingerprint: {_home(folder / 'server').fingerprint}")


@deploy.command(rich_help_panel=_SET_UP)
def keys(
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    address: Annotated[str, typer.Option(help="HOST:PORT at which the server will reach this party.")],
) -> None:
    """Make a helper's or key holder's own keys, so that the server's operator never sees them."""
    from veilrec.federation.keys import CARD, new_aggregator

    new_aggregator(folder, address)
    print(f"Send {folder / CARD} to whoever runs init, and keep the rest secret.")


@deploy.command(rich_help_panel=_SET_UP)
def enrol(
    folder: Federation,
    names: Names,
    users: Annotated[int, typer.Option(min=1, max=MAX_USERS_EACH, help="Users on each node.")] = 1,
) -> None:
    """Enrol more nodes, each with a folder of its name."""
    from veilrec.federation import founding

    founding.enrol(folder, names, users)
    print(f"Enrolled. Send {folder / 'enrolment.json'} to any aggregator whose folder is elsewhere.")


@deploy.command(rich_help_panel=_SET_UP)
def revoke(folder: Federation, names: Names) -> None:
    """Stop accepting nodes."""
    from veilrec.federation import founding

    founding.revoke(folder, names)
    print(f"Revoked. Send {folder / 'enrolment.json'} to any aggregator whose folder is elsewhere.")


@deploy.command(rich_help_panel=_RUN)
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
    from veilrec.server.operations.training import train

    print(train(_home(folder, "server"), out, parse(JobOptions, options), epsilon, stay=stay))
    print(f"Stored in {out}")


@deploy.command(rich_help_panel=_RUN)
def helper(folder: Party, listen: Listen = None) -> None:
    """Verify and sum the other share of each report, and add noise."""
    from veilrec.server.services.running import run_service

    run_service(_home(folder, "helper"), listen)


@deploy.command(rich_help_panel=_RUN)
def key_holder(folder: Party, listen: Listen = None) -> None:
    """Decrypt each round's sum once, and add noise."""
    from veilrec.server.services.running import run_service

    run_service(_home(folder, "key-holder"), listen)


@deploy.command(rich_help_panel=_RUN)
def client(
    folder: Party,
    server: Annotated[
        str | None, typer.Option(help="Reach the server here, not at its pinned address.")
    ] = None,
) -> None:
    """Answer the server's rounds from the local history, within this device's own limits."""
    from veilrec.client.device.node import Device

    Device(_home(folder, "client")).run(server)


@deploy.command(rich_help_panel=_RUN)
@with_options(AuditJob)
def audit(folder: Party, run: RunFolder, **options: Any) -> None:
    """As the server, audit a run's model privately on the devices, and write a report."""
    from veilrec.cli.deployment import audit as work
    from veilrec.report.verdict import verdict

    audited, found = work.audit(_home(folder, "server"), run, parse(AuditJob, options))
    print(verdict(audited.result, found))
    print(f"Wrote {run / 'audit.json'} and {run / 'report.html'}")
    if not found["limits"]["passed"]:
        raise typer.Exit(LIMIT_NOT_MET)


@deploy.command(rich_help_panel=_RUN)
def status(
    folder: Party, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show any party's budget spent, rounds and refusals."""
    from veilrec.cli.deployment import status as work

    found = work.status(_home(folder))
    print(json.dumps(found, indent=1) if as_json else work.status_text(found))


@deploy.command(rich_help_panel=_RUN)
def health(folder: Party, listen: Listen = None) -> None:
    """Exit with 0 if this party is running and reachable."""
    from veilrec.cli.deployment.status import check_health

    check_health(_home(folder), listen)
    print("healthy")


@deploy.command(rich_help_panel=_DEVICE)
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


@deploy.command(rich_help_panel=_DEVICE)
@with_options(RecommendOptions, without=set(DataOptions.model_fields) - {"items"})
def recommend(folder: Party, **options: Any) -> None:
    """Print lists as CSV, from the last model and the local history. It works offline."""
    from veilrec.cli.deployment import device
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(device.recommend(_store(folder), parse(RecommendOptions, options))))


@deploy.command(rich_help_panel=_DEVICE)
def export(folder: Party) -> None:
    """Print the local history and attributes as CSV."""
    from veilrec.cli.deployment import device
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(device.export(_store(folder).dataset())))


@deploy.command(rich_help_panel=_DEVICE)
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


@deploy.command(rich_help_panel=_DEVICE)
def withdraw(folder: Party) -> None:
    """Stop taking part. A running client sends no further report, and exits."""
    _store(folder).withdraw()
    print("Withdrawn. The local history and model are kept; see erase.")


@deploy.command(rich_help_panel=_DEVICE)
def rejoin(folder: Party) -> None:
    """Undo withdraw, with the ledger as it was."""
    _store(folder).rejoin()
    print("The client can be started again.")
