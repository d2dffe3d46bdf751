from typing import Any

import veilrec
from veilrec.cli.output import show_run
from veilrec.cli.parameters import Config, Data, Out, Overwrite, Quiet, with_options
from veilrec.simulations.attacks.options import AttackSettings


@with_options(AttackSettings)
def attack(
    data: Data,
    out: Out,
    config: Config = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    **settings: Any,
) -> None:
    """Train with simulated attackers, and compare clean, attacked and defended runs.

    For example: veilrec attack synthetic --attack promote --out attacked
    """
    show_run(veilrec.attack(data, out, config=config, overwrite=overwrite, quiet=quiet, **settings))
