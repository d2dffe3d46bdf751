"""Commands that run a party, or look at one."""

import json
from typing import Annotated, Any

import typer

from veilrec.cli.commands.deploy.party import Party, open_home
from veilrec.cli.parameters import LIMIT_NOT_MET, Out, RunFolder, with_options
from veilrec.federation.options import JobOptions
from veilrec.options import parse
from veilrec.server.operations.settings import AuditJob

_PANEL = "Run"
commands = typer.Typer()

Listen = Annotated[str | None, typer.Option(help="HOST:PORT. Default: the address in the federation file.")]


@commands.command(rich_help_panel=_PANEL)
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

    print(train(open_home(folder, "server"), out, parse(JobOptions, options), epsilon, stay=stay))
    print(f"Stored in {out}")


@commands.command(rich_help_panel=_PANEL)
def helper(folder: Party, listen: Listen = None) -> None:
    """Verify and sum the other share of each report, and add noise."""
    from veilrec.server.services.running import run_service

    run_service(open_home(folder, "helper"), listen)


@commands.command(rich_help_panel=_PANEL)
def key_holder(folder: Party, listen: Listen = None) -> None:
    """Decrypt each round's sum once, and add noise."""
    from veilrec.server.services.running import run_service

    run_service(open_home(folder, "key-holder"), listen)


@commands.command(rich_help_panel=_PANEL)
def client(
    folder: Party,
    server: Annotated[
        str | None, typer.Option(help="Reach the server here, not at its pinned address.")
    ] = None,
) -> None:
    """Answer the server's rounds from the local history, within this device's own limits."""
    from veilrec.client.device.node import Device

    Device(open_home(folder, "client")).run(server)


@commands.command(rich_help_panel=_PANEL)
@with_options(AuditJob)
def audit(
    folder: Party,
    run: RunFolder,
    epsilon: Annotated[float, typer.Option(help="What the audit spends of the federation's budget.")],
    **options: Any,
) -> None:
    """As the server, audit a run's model privately on the devices, and write a report."""
    from veilrec.cli.deployment import audit as work
    from veilrec.report.verdict import verdict
    from veilrec.runs.run import AUDIT, REPORT

    audited, found = work.audit(
        open_home(folder, "server"), run, parse(AuditJob, options | {"epsilon": epsilon})
    )
    print(verdict(audited.result, found))
    print(f"Wrote {run / AUDIT} and {run / REPORT}")
    if not found["limits"]["passed"]:
        raise typer.Exit(LIMIT_NOT_MET)


@commands.command(rich_help_panel=_PANEL)
def status(
    folder: Party, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show any party's budget spent, rounds and refusals."""
    from veilrec.cli.deployment import status as work

    found = work.status(open_home(folder))
    print(json.dumps(found, indent=1) if as_json else work.status_text(found))


@commands.command(rich_help_panel=_PANEL)
def health(folder: Party, listen: Listen = None) -> None:
    """Exit with 0 if this party is running and reachable."""
    from veilrec.cli.deployment.status import check_health

    check_health(open_home(folder), listen)
    print("healthy")
