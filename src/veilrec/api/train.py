"""`veilrec.train`."""

from pathlib import Path
from typing import Any

from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.runs.run import Run
from veilrec.simulations.experiment import experiment
from veilrec.simulations.settings import Settings


def train(
    data: Any,
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Train a model in a simulated federation, with each user as a client.

    `data` is a file, a folder, a known name, a data frame or a sparse matrix. `settings` are the options of
    `veilrec train`, such as `epsilon=4`, and win over the TOML file `config`. With `out`, the run is stored
    there, and an unfinished one is resumed. Printing the run gives a summary.
    """
    parsed, folder = parse(Settings, settings, config), None if out is None else Path(out)
    with (
        Progress(quiet) as progress,
        experiment(data, folder, parsed, progress, overwrite=overwrite) as begun,
    ):
        return begun.finish(begun.run(progress))
