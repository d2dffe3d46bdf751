"""Command options made from settings classes, and those that commands share."""

import functools
import inspect
import types
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

if TYPE_CHECKING:
    from veilrec.training.run import Run

Data = Annotated[
    str,
    typer.Argument(help="A file, a MovieLens or RecBole folder, or a known name such as ml-1m or synthetic."),
]
RunFolder = Annotated[Path, typer.Argument(help="A run folder, or for lists an export.")]
Out = Annotated[
    Path, typer.Option(metavar="FOLDER", help="The run folder. An unfinished run there is resumed.")
]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A TOML file of settings. Options win over it.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run in the folder.")]
JsonOut = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write the figures to this JSON file.")
]
PerUser = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write each user's exact metrics to this CSV or Parquet file."),
]
OverwriteOut = Annotated[bool, typer.Option("--overwrite", help="Replace the files at --out.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]

LIMIT_NOT_MET = 3
"""The exit status when a model breaks a limit on CVaR or RecGap."""

Command = Callable[..., None]
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def with_options(
    kind: type[BaseModel], *, without: Collection[str] = (), **flags: Any
) -> Callable[[Command], Command]:
    """Give a command's `**settings` one option for each field of `kind`. It gets only those that were set.

    `flags` are more options, such as `quiet=Quiet`, that the command passes on in the same way.
    """

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        taken = {parameter.name for parameter in own}
        for name, annotation in flags.items():
            default = False if get_args(annotation)[0] is bool else None
            own.append(inspect.Parameter(name, _KEYWORD, default=default, annotation=annotation))
        added = [
            _option(name, kind.model_fields[name], (owner.__doc__ or "Options").splitlines()[0])
            for owner in kind.__mro__
            for name in inspect.get_annotations(owner)
            if name in kind.model_fields and name not in without and name not in taken
        ]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            command(
                **{name: value for name, value in given.items() if value not in (None, ()) or name in taken}
            )

        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return run

    return decorate


def add_model_options(command: Any, kind: type[BaseModel]) -> None:
    """Give the fields of a plugin's settings class to each command under `command` that takes --model."""
    for inner in getattr(command, "commands", {}).values():
        add_model_options(inner, kind)
    if "model" in (taken := {parameter.name for parameter in command.params}):
        carrier = typer.Typer(add_completion=False)
        carrier.command()(with_options(kind, without=taken)(lambda **_: None))
        command.params += typer.main.get_command(carrier).params


def _option(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    kind: Any = field.annotation
    if get_origin(kind) in (Union, types.UnionType):
        kind = get_args(kind)[0]
    is_repeated, text = get_origin(kind) in (tuple, list), [field.description]
    if is_repeated:
        kind = get_args(kind)[0]
        kind = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    metavar = {bool: "", int: "N", float: "X"}.get(kind, "TEXT")
    if get_origin(kind) is Literal:
        text.append(f"One of {', '.join(get_args(kind))}.")
        kind, metavar = str, "NAME"
    if field.is_required():
        text.append("Required.")
    elif field.default:
        text.append(f"Default: {field.default:{'g' if isinstance(field.default, float) else ''}}.")
    option = typer.Option(
        help=" ".join(filter(None, text)), metavar=metavar, rich_help_panel=panel, show_default=False
    )
    if is_repeated:
        kind = types.GenericAlias(list, kind)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, _KEYWORD, default=None, annotation=annotation)


def show_run(run: "Run") -> None:
    """Ends the command with LIMIT_NOT_MET if the gate held the model back."""
    from veilrec.training.summary import held_back

    print(run)
    print(f"Stored in {run.path}")
    if held_back(run.result):
        raise typer.Exit(LIMIT_NOT_MET)
