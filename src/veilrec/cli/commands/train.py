from typing import Any

import veilrec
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
    """Train a model in a simulated federation, with each user as a client."""
    print(veilrec.train(data, out, config=config, overwrite=overwrite, quiet=quiet, **settings))
    print(f"Stored in {out}")
