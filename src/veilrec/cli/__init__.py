"""The veilrec command. Its modules import their work only when it runs, so that help is quick."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import click
import typer
from typer.core import TyperGroup

from veilrec import plugins
from veilrec.cli import change, lists, measuring, training
from veilrec.cli.parameters import add_model_options
from veilrec.errors import VeilrecError
from veilrec.screen import SafeStream, visible
from veilrec.startup import collect_rarely

_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Train": (training.demo, training.plan, training.embed, training.train, training.export),
    "Recommend": (lists.recommend, lists.similar, lists.factors),
    "Measure": (
        measuring.audit,
        measuring.compare,
        measuring.study,
        measuring.privacy_audit,
        measuring.attack,
        measuring.feedback,
        measuring.frontier,
    ),
}


@contextmanager
def _visible_usage_errors() -> Iterator[None]:
    """They quote arguments, and rich shows them."""
    try:
        yield
    except click.ClickException as error:
        error.message = visible(error.message)  # type: ignore[misc]
        raise


class _Commands(TyperGroup):
    parse_args = _visible_usage_errors()(TyperGroup.parse_args)
    invoke = _visible_usage_errors()(TyperGroup.invoke)


app = typer.Typer(
    cls=_Commands,
    help="A federated recommender with user-level differential privacy. To try it: veilrec demo",
    no_args_is_help=True,
    add_completion=False,
    # Rich tracebacks can print local variables, which may be keys or histories.
    pretty_exceptions_enable=False,
)
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(change.commands, name="deploy", rich_help_panel="Deploy")


@app.callback()
def _load_plugins(
    context: typer.Context,
    plugin: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Run this Python file first, to add its models and attacks."),
    ] = None,
) -> None:
    for path in plugin or ():
        plugins.load(path)
    if plugin:
        from veilrec.models.registry import added_options

        for kind in added_options():
            add_model_options(context.command, kind)


def main() -> None:
    collect_rarely()
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    # Python has None for a stream that was closed before it started.
    sys.stdout, sys.stderr = (
        own if isinstance(own, SafeStream) else SafeStream(own or io.TextIOWrapper(io.BytesIO()))
        for own in (sys.stdout, sys.stderr)
    )
    try:
        try:
            app()
        finally:
            _flush_output()
    except BrokenPipeError:
        sys.exit(1)
    except (VeilrecError, OSError, MemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split()) or 'out of memory'}")


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python would try again as it exits, and complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
