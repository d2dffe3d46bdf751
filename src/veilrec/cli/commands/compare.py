from pathlib import Path
from typing import Annotated, Any

import typer

from veilrec.cli.parameters import Data, Quiet, with_options
from veilrec.data.options import DataOptions
from veilrec.errors import StorageError
from veilrec.options import parse
from veilrec.simulations.settings import Settings


@with_options(DataOptions)
def compare(
    data: Data,
    reference: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="random, popularity, local-only, item-knn, bpr, als, slim, ease or mult-vae. "
            "Repeat it for several. Default: all.",
        ),
    ] = None,
    test: Annotated[str | None, typer.Option(help="A file of test rows. Default: hold out.")] = None,
    seed: Annotated[int | None, typer.Option(help="Split as `train` does with this seed.")] = None,
    out: Annotated[Path | None, typer.Option(help="Also write the figures to this JSON file.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    quiet: Quiet = False,
    **options: Any,
) -> None:
    """Score central, non-private recommenders, to set a private run beside."""
    from veilrec.progress import Progress
    from veilrec.simulations.references import comparison, table
    from veilrec.storage import write_json

    settings = parse(Settings, options | {"test": test, "seed": seed})
    if out and out.exists() and not overwrite:
        raise StorageError(f"{out} exists; choose another --out, or pass --overwrite")
    with Progress(quiet) as progress:
        result = comparison(data, reference or (), settings, progress)
    print(table(result), flush=True)
    if out:
        write_json(out, result)
