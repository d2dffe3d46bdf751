import typer

from veilrec.cli.commands.deploy import on_device, running, setting_up

deploy = typer.Typer(help="Run a real federation: a server, its helpers and devices.", no_args_is_help=True)
for group in (setting_up, running, on_device):
    deploy.add_typer(group.commands)
