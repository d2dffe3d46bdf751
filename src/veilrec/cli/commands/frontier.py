from pathlib import Path
from typing import Annotated, Any

import typer

from veilrec.cli.parameters import Config, Data, Quiet, with_options
from veilrec.errors import StorageError
from veilrec.options import parse
from veilrec.simulations.health.options import FrontierOptions


@with_options(FrontierOptions, without=("split", "holdout", "users"))
def frontier(
    data: Data = "synthetic",
    out: Annotated[Path, typer.Option(help="The folder for the plots and their numbers.")] = Path("frontier"),
    config: Config = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier frontier.")] = False,
    quiet: Quiet = False,
    **settings: Any,
) -> None:
    """Train the health agents, and draw reward against CVaR over lambda and by user type."""
    from veilrec.progress import Progress
    from veilrec.report.frontier import frontier_svg, frontier_text, user_types_svg
    from veilrec.simulations.health.frontier import trace
    from veilrec.storage import write_atomically, write_json

    options = parse(FrontierOptions, settings, config)
    numbers, plots = "frontier.json", {"frontier.svg": frontier_svg, "user-types.svg": user_types_svg}
    for name in (numbers, *plots):
        if (out / name).exists() and not overwrite:
            raise StorageError(f"{out / name} exists; choose another --out, or pass --overwrite")
    out.mkdir(parents=True, exist_ok=True)
    with Progress(quiet) as progress:
        result = trace(data, options, progress)
    write_json(out / numbers, result)
    for name, draw in plots.items():
        write_atomically(out / name, draw(result))
    print(frontier_text(result))
    print(f"Wrote {', '.join((numbers, *plots))} to {out}")
