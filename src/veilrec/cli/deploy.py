"""Commands that set up and run a real federation."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from veilrec.api import deploy
from veilrec.cli.parameters import LIMIT_NOT_MET, Config, Out, RunFolder, with_options
from veilrec.client.options import RecommendOptions
from veilrec.data.options import ITEM_TABLE_SETTINGS, DataOptions
from veilrec.protocol.options import MAX_USERS_EACH, JobOptions
from veilrec.server.options import AuditJob, FoundingSettings

_SET_UP, _RUN, _ON_A_DEVICE = "Set up", "Run", "On a device"
commands = typer.Typer(help="Run a real federation: a server, its helpers and devices.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(help="This party's folder.")]
Listen = Annotated[str | None, typer.Option(help="HOST:PORT. Default: the address in the federation file.")]
Federation = Annotated[Path, typer.Argument(help="The folder that init made.")]
Names = Annotated[list[str], typer.Argument(help="Names of nodes.")]
Metrics = Annotated[str | None, typer.Option(help="Serve Prometheus metrics at this HOST:PORT.")]
Server = Annotated[
    str | None, typer.Option(help="Reach the server at this HOST:PORT, or at a reverse proxy's https URL.")
]
Proxy = Annotated[str | None, typer.Option(help="The URL of an HTTP proxy. None comes from the environment.")]


def _stop_on_sigterm(status: int = 0) -> None:
    """Connections and stores are closed as after an error. A job that is cut short must not exit with 0."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(status))


@commands.command(rich_help_panel=_SET_UP)
@with_options(FoundingSettings)
def init(
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    items: Annotated[Path, typer.Option(help="The public catalogue: a table with one row for each item.")],
    config: Config = None,
    **settings: Any,
) -> None:
    """Make the federation file, and a folder with its own keys for each party."""
    print(deploy.init(folder, items, config=config, **settings))


@commands.command(rich_help_panel=_SET_UP)
def keys(
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    address: Annotated[str, typer.Option(help="HOST:PORT at which the server will reach this party.")],
) -> None:
    """Make a helper's or key holder's own keys, so that the server's operator never sees them."""
    print(f"Send {deploy.keys(folder, address)} to whoever runs init, and keep the rest secret.")


@commands.command(rich_help_panel=_SET_UP)
def enrol(
    folder: Federation,
    names: Names,
    users: Annotated[int, typer.Option(min=1, max=MAX_USERS_EACH, help="Users on each node.")] = 1,
) -> None:
    """Enrol more nodes, each with a folder of its name."""
    enrolment = deploy.enrol(folder, names, users=users)
    print(f"Enrolled. Send {enrolment} to any aggregator whose folder is elsewhere.")


@commands.command(rich_help_panel=_SET_UP)
def revoke(
    folder: Annotated[
        Path, typer.Argument(help="The folder that init made, or for devices that joined, the server's.")
    ],
    names: Annotated[list[str], typer.Argument(help="Names of nodes, or ids, tokens or invitations' names.")],
) -> None:
    """Stop accepting nodes, or an invitation."""
    file = deploy.revoke(folder, names)
    print(f"Revoked. Send {file} to any aggregator whose folder is elsewhere." if file else "Revoked.")


@commands.command(rich_help_panel=_SET_UP)
def invite(
    folder: Annotated[Path, typer.Argument(help="The server's folder.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")],
    tokens: Annotated[bool, typer.Option("--tokens", help="Each device needs a token of its own.")] = False,
    url: Annotated[
        str | None, typer.Option(help="The https URL of a reverse proxy before the server.")
    ] = None,
) -> None:
    """Write the invitation that an app ships with."""
    print(deploy.invite(folder, out, tokens=tokens, url=url))


@commands.command(rich_help_panel=_RUN)
@with_options(JobOptions)
def server(
    folder: Folder,
    out: Out,
    epsilon: Annotated[
        float | None, typer.Option(help="Spend less than the federation allows a run.")
    ] = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="Keep serving the model to devices that come later.")
    ] = False,
    every: Annotated[
        float | None,
        typer.Option(
            metavar="DAYS", help="Keep serving, and train this often. --out gets a folder for each run."
        ),
    ] = None,
    items: Annotated[
        Path | None, typer.Option(help="With --every, a table that becomes the catalogue before each job.")
    ] = None,
    **options: Any,
) -> None:
    """Train and serve the model to the devices. Another --out trains again, on the same ledgers."""
    _stop_on_sigterm(0 if stay or every else 128 + signal.SIGTERM)
    print(deploy.server(folder, out, epsilon=epsilon, stay=stay, every=every, items=items, **options))
    print(f"Stored in {out}")


@commands.command(rich_help_panel=_RUN)
def helper(folder: Folder, listen: Listen = None, metrics: Metrics = None) -> None:
    """Verify and sum the other share of each report, and add noise."""
    _stop_on_sigterm()
    deploy.helper(folder, listen=listen, metrics=metrics)


@commands.command(rich_help_panel=_RUN)
def key_holder(folder: Folder, listen: Listen = None, metrics: Metrics = None) -> None:
    """Decrypt each round's sum once, and add noise."""
    _stop_on_sigterm()
    deploy.key_holder(folder, listen=listen, metrics=metrics)


@commands.command(rich_help_panel=_RUN)
def client(folder: Folder, server: Server = None, proxy: Proxy = None) -> None:
    """Sync again and again: answer each round from the local history, within this device's own limits."""
    _stop_on_sigterm()
    deploy.client(folder, server=server, proxy=proxy)


@commands.command(rich_help_panel=_RUN)
@with_options(AuditJob)
def audit(
    folder: Folder,
    run: RunFolder,
    epsilon: Annotated[float, typer.Option(help="What the audit spends of the federation's budget.")],
    **options: Any,
) -> None:
    """As the server, audit a run's model privately on the devices, and write a report."""
    from veilrec.report.audit import verdict
    from veilrec.training.run import AUDIT, REPORT, Run

    _stop_on_sigterm(128 + signal.SIGTERM)
    found = deploy.audit(folder, run, epsilon=epsilon, **options)
    print(verdict(Run.open(run).result, found))
    print(f"Wrote {run / AUDIT} and {run / REPORT}")
    if not found["limits"]["passed"]:
        raise typer.Exit(LIMIT_NOT_MET)


@commands.command(rich_help_panel=_RUN)
def status(
    folder: Folder, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show any party's budget spent, rounds and refusals."""
    from veilrec.server.status import status_text

    found = deploy.status(folder)
    print(json.dumps(found, indent=1) if as_json else status_text(found))


@commands.command(rich_help_panel=_RUN)
def health(folder: Folder, listen: Listen = None) -> None:
    """Exit with 0 if this party is running and reachable."""
    deploy.health(folder, listen=listen)
    print("healthy")


@commands.command(rich_help_panel=_ON_A_DEVICE)
def join(
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    invitation: Annotated[Path, typer.Argument(help="The file from invite.")],
    token: Annotated[str | None, typer.Option(help="This device's own, if the invitation needs one.")] = None,
    server: Server = None,
    proxy: Proxy = None,
) -> None:
    """Make this device's keys, and enrol it with the running server."""
    found = deploy.join(folder, invitation, token=token, server=server, proxy=proxy).status()
    print(f"Joined federation {found['federation']} as {found['id']}.\n{found['unit']}")


@commands.command(rich_help_panel=_ON_A_DEVICE)
def sync(
    folder: Folder,
    server: Server = None,
    proxy: Proxy = None,
    defer: Annotated[bool, typer.Option("--defer", help="Send a new report at the next sync.")] = False,
) -> None:
    """Connect once, fetch the model, report to the open round, and exit."""
    print(deploy.sync(folder, server=server, proxy=proxy, defer=defer))


@commands.command(rich_help_panel=_ON_A_DEVICE)
@with_options(DataOptions, without=("k_core", "split", "holdout", "items", "item_vectors"))
def add(
    folder: Folder,
    history: Annotated[Path | None, typer.Argument(help="A file of interactions.")] = None,
    item: Annotated[list[str] | None, typer.Option(help="An item's id. Repeat it for more.")] = None,
    attribute: Annotated[list[str] | None, typer.Option(help="NAME=VALUE, such as gender=F.")] = None,
    **options: Any,
) -> None:
    """Add interactions or attributes to the local history."""
    print(deploy.add(folder, history, items=item or [], attributes=attribute or [], **options))


@commands.command(rich_help_panel=_ON_A_DEVICE)
@with_options(RecommendOptions, without=DataOptions.model_fields.keys() - ITEM_TABLE_SETTINGS)
def recommend(folder: Folder, **options: Any) -> None:
    """Print lists as CSV, from the last model and the local history. It works offline."""
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(deploy.recommend(folder, **options)))


@commands.command(rich_help_panel=_ON_A_DEVICE)
def export(folder: Folder) -> None:
    """Print the local history and attributes as CSV."""
    from veilrec.client.lists import csv_text

    sys.stdout.write(csv_text(deploy.export(folder)))


@commands.command(rich_help_panel=_ON_A_DEVICE)
def erase(
    folder: Folder,
    user: Annotated[str | None, typer.Option(help="Erase this user of the node only.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Erase every user of the node.")] = False,
) -> None:
    """Delete local histories and attributes for good. The ledger is kept."""
    deploy.erase(folder, user=user, everything=everything)
    print("Erased. The budget already spent stays spent.")


@commands.command(rich_help_panel=_ON_A_DEVICE)
def withdraw(folder: Folder) -> None:
    """Stop taking part. A running client sends no further report, and exits."""
    deploy.withdraw(folder)
    print("Withdrawn. The local history and model are kept; see erase.")


@commands.command(rich_help_panel=_ON_A_DEVICE)
def rejoin(folder: Folder) -> None:
    """Undo withdraw, with the ledger as it was."""
    deploy.rejoin(folder)
    print("The client can be started again.")
