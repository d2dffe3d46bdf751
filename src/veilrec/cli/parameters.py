"""Command options made from settings classes, and what commands share about their output."""

import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from veilrec.errors import StorageError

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
OverwriteOut = Annotated[bool, typer.Option("--overwrite", help="Replace the files at --out.")]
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
    is_repeated, text = get_origin(kind) in (tuple, list), [field.description]
    if is_repeated:
        kind = get_args(kind)[0]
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
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


if TYPE_CHECKING:
    from veilrec.training.run import Run

_LIST_COLUMNS = ["user", "rank", "item", "score", "title", "because", "because_items", "moved"]


def show_run(run: "Run") -> None:
    """Ends the command with LIMIT_NOT_MET if the gate held the model back."""
    from veilrec.training.summary import held_back

    print(run)
    print(f"Stored in {run.path}")
    if held_back(run.result):
        raise typer.Exit(LIMIT_NOT_MET)


def check_new_file(path: Path, inputs: Iterable[object], *, overwrite: bool, own: bool = False) -> None:
    """For before the work, which a bad --out would otherwise waste."""
    from veilrec.training.folder import check_output

    check_output(path, inputs, overwrite=overwrite, own=own)
    if not path.parent.is_dir():
        raise StorageError(f"cannot write {path}: there is no folder {path.parent}")


def check_list_file(path: Path, inputs: Iterable[object], *, overwrite: bool) -> None:
    """As `check_new_file`, but earlier lists, which their columns show, are replaced unasked."""
    import polars as pl

    names = []
    if path.is_file() and path.suffix.lower() == ".parquet":
        with suppress(pl.exceptions.PolarsError):
            names = list(pl.read_parquet_schema(path.read_bytes()))
    elif path.is_file():
        with path.open(encoding="utf-8", errors="replace") as file:
            names = file.readline(200).rstrip("\n").split(",")
    own = names[:4] == _LIST_COLUMNS[:4] and set(names) <= set(_LIST_COLUMNS)
    check_new_file(path, inputs, overwrite=overwrite, own=own)


def given(config: Path | None, settings: dict[str, Any]) -> list[object]:
    """A command's settings file and all its settings, some of which name inputs."""
    from veilrec.options import read_toml

    return [config, *(read_toml(config) if config else {}).values(), *settings.values()]
