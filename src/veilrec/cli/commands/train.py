from typing import Any

import veilrec
from veilrec.cli.output import show_run
from veilrec.cli.parameters import Config, Data, Out, Overwrite, Quiet, with_options
from veilrec.simulations.settings import Settings


@with_options(Settings)
def train(
    data: Data,
    out: Out,
    config: Config = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    **settings: Any,
) -> None:
    """Train a private model in a simulated federation, with each user as a client.

    For example: veilrec train ratings.csv --epsilon 4 --out run
    """
    show_run(veilrec.train(data, out, config=config, overwrite=overwrite, quiet=quiet, **settings))
