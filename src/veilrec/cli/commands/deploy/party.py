"""The folder that most deploy commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from veilrec.federation.home import Home

Party = Annotated[Path, typer.Argument(help="This party's folder.")]


def open_home(folder: Path, *roles: str) -> "Home":
    from veilrec.federation.home import Home

    return Home(folder, *roles)
