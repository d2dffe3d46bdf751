from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.output import check_new_file
from veilrec.cli.parameters import Data, JsonOut, OverwriteOut, Quiet, with_options
from veilrec.simulations.settings import SplitSettings


@with_options(SplitSettings)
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
    test: Annotated[
        str | None, typer.Option(metavar="FILE", help="A file of test rows. Default: hold some rows out.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Split as train does with this seed.")] = None,
    out: JsonOut = None,
    overwrite: OverwriteOut = False,
    quiet: Quiet = False,
    **settings: Any,
) -> None:
    """Score central, non-private recommenders, to see what privacy costs.

    For example: veilrec compare ratings.csv --reference popularity --reference ease
    """
    from veilrec.report.references import comparison_text
    from veilrec.storage import write_json

    if out:
        check_new_file(out, [data, test, *settings.values()], overwrite=overwrite)
    result = veilrec.compare(data, reference or (), test=test, seed=seed, quiet=quiet, **settings)
    print(comparison_text(result), flush=True)
    if out:
        write_json(out, result, secret=True)
