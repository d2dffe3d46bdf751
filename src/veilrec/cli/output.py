"""What commands share about their output."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from veilrec.cli.parameters import LIMIT_NOT_MET
from veilrec.errors import StorageError

if TYPE_CHECKING:
    from veilrec.runs.run import Run

_LIST_COLUMNS = ["user", "rank", "item", "score", "title", "because", "because_items", "moved"]


def show_run(run: "Run") -> None:
    """Ends the command with LIMIT_NOT_MET if the gate held the model back."""
    from veilrec.runs.summary import held_back

    print(run)
    print(f"Stored in {run.path}")
    if held_back(run.result):
        raise typer.Exit(LIMIT_NOT_MET)


def check_new_file(path: Path, inputs: Iterable[object], *, overwrite: bool, own: bool = False) -> None:
    """For before the work, which a bad --out would otherwise waste."""
    from veilrec.runs.folder import check_output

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
