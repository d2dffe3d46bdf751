from pathlib import Path
from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.output import check_new_file, given
from veilrec.cli.parameters import Config, Data, OverwriteOut, Quiet, with_options
from veilrec.simulations.health.options import FrontierOptions


@with_options(FrontierOptions, without=("split", "holdout", "users"))
def frontier(
    data: Data = "synthetic",
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where the plots go.")] = Path("frontier"),
    config: Config = None,
    overwrite: OverwriteOut = False,
    quiet: Quiet = False,
    **settings: Any,
) -> None:
    """Plot what recommenders give up in ratings to lower the risk of the worst-off users (CVaR).

    It trains small agents in a simulated world, each with its own weight, lambda, on risk.
    """
    from veilrec.report.frontier import frontier_svg, frontier_text, user_types_svg
    from veilrec.storage import write_atomically, write_json

    numbers, plots = "frontier.json", {"frontier.svg": frontier_svg, "user-types.svg": user_types_svg}
    for name in (numbers, *plots) if out.exists() else ():
        check_new_file(out / name, [data, *given(config, settings)], overwrite=overwrite)
    result = veilrec.frontier(data, config=config, quiet=quiet, **settings)
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_json(out / numbers, result, secret=True)
    for name, draw in plots.items():
        write_atomically(out / name, draw(result), secret=True)
    print(frontier_text(result))
    print(f"Wrote {', '.join((numbers, *plots))} to {out}")
