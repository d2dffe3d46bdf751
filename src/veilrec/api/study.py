"""`veilrec.study`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.simulations.settings import SimulationOptions
from veilrec.simulations.study.running import Study, run_study


def study(
    design: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    data: Any = None,
    dry_run: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    quiet: bool = False,
) -> Study:
    """Sweep settings over seeds. `design` is a study's TOML file, or a dict with the same keys.

    `data` replaces the study's, and may be a data frame or a sparse matrix. `out` gets the tables, figures
    and page, and its finished cells are not run again. A cell that fails is listed in `failures`.
    """
    execution = parse(SimulationOptions, {"workers": workers, "ray": ray})
    return run_study(
        design, None if out is None else Path(out), data, execution, Progress(quiet), dry_run=dry_run
    )
