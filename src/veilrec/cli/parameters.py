"""Command options made from settings classes, so that each setting is declared once."""

import functools
import inspect
import types
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

Data = Annotated[
    str,
    typer.Argument(help="A file, a MovieLens or RecBole folder, or a known name such as ml-1m or synthetic."),
]
RunFolder = Annotated[Path, typer.Argument(help="A run folder.")]
Out = Annotated[Path, typer.Option(help="The run folder. An unfinished run there is resumed.")]
Config = Annotated[Path | None, typer.Option(help="A TOML file of settings. Options win over it.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run in the folder.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]

LIMIT_NOT_MET = 3
"""The exit status when a model breaks a limit on CVaR or RecGap."""

Command = Callable[..., None]


def with_options(kind: type[BaseModel], *, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command's `**settings` one option for each field of `kind`. It gets only those that were set."""

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        taken = {parameter.name for parameter in own}
        added = [
            _option(name, kind.model_fields[name], (owner.__doc__ or "Options").splitlines()[0])
            for owner in kind.__mro__
            for name in inspect.get_annotations(owner)
            if name in kind.model_fields and name not in without and name not in taken
        ]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            command(**{name: value for name, value in given.items() if value is not None or name in taken})

        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return run

    return decorate


def _option(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    kind: Any = field.annotation
    if get_origin(kind) in (Union, types.UnionType):
        kind = get_args(kind)[0]
    choices = None
    if get_origin(kind) is Literal:
        kind, choices = str, "|".join(get_args(kind))
    elif get_origin(kind) in (tuple, list):
        kind = list[get_args(kind)[0]]  # type: ignore[misc]
    shown = "" if field.is_required() or field.default in (None, (), False) else f" Default: {field.default}."
    listed = f" One of {choices.replace('|', ', ')}." if choices else ""
    option = typer.Option(
        help=f"{field.description}{listed}{shown}",
        metavar="NAME" if choices else "" if kind is bool else {int: "N", float: "X"}.get(kind, "TEXT"),
        rich_help_panel=panel,
        show_default=False,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
