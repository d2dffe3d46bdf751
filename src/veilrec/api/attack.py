"""`veilrec.attack`."""

from pathlib import Path
from typing import Any

from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.runs.run import Run
from veilrec.simulations.attacks.options import AttackSettings
from veilrec.simulations.attacks.running import simulate_attack


def attack(
    data: Any,
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Train as `train` does, with simulated attackers among the clients, such as `attack="promote"`.

    The run holds the model trained under attack. `result["attack"]` compares it with a clean and an
    undefended one.
    """
    parsed = parse(AttackSettings, settings, config)
    with Progress(quiet) as progress:
        return simulate_attack(
            data, None if out is None else Path(out), parsed, progress, overwrite=overwrite
        )
