"""The veilrec command. Its modules import their work only when it runs, so that help is quick."""

import atexit
import gc
import os
import pkgutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from veilrec import plugins
from veilrec.cli import commands
from veilrec.errors import VeilrecError

app = typer.Typer(
    help="A federated recommender with user-level differential privacy.",
    no_args_is_help=True,
    add_completion=False,
    # Rich tracebacks can print local variables, which may be keys or histories.
    pretty_exceptions_enable=False,
)
for module in pkgutil.iter_modules(commands.__path__):
    command = pkgutil.resolve_name(f"{commands.__name__}.{module.name}:{module.name}")
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=module.name)
    else:
        app.command()(command)


@app.callback()
def _load_plugins(
    plugin: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Run this Python file first, to add its models and attacks."),
    ] = None,
) -> None:
    for path in plugin or ():
        plugins.load(path)


def main() -> None:
    # Without this, Python spends a third of a second on exit looking for cycles among the libraries' objects.
    atexit.register(gc.freeze)
    try:
        app()
    except BrokenPipeError:
        # Whoever read the output has left. Python would complain again while flushing it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (VeilrecError, OSError, MemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split()) or 'out of memory'}")
