"""What commands share about their output."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from veilrec.cli.parameters import LIMIT_NOT_MET
from veilrec.errors import StorageError

if TYPE_CHECKING:
    from veilrec.runs.run import Run


def show_run(run: "Run") -> None:
    """Ends the command with LIMIT_NOT_MET if the gate held the model back."""
    from veilrec.runs.summary import held_back

    print(run)
    print(f"Stored in {run.path}")
    if held_back(run.result):
        raise typer.Exit(LIMIT_NOT_MET)


def check_new_file(path: Path, *, overwrite: bool) -> None:
    """For before the work, which a bad --out would otherwise waste."""
    if path.is_dir():
        raise StorageError(f"{path} is a folder; --out must name a file")
    if path.exists() and not overwrite:
        raise StorageError(f"{path} exists; choose another --out, or pass --overwrite")
    if not path.parent.is_dir():
        raise StorageError(f"cannot write {path}: there is no folder {path.parent}")
