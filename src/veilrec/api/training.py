"""Calls that make and publish a model."""

from pathlib import Path
from typing import Any

from veilrec.errors import SettingsError
from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.simulations.experiment import experiment
from veilrec.simulations.options import Settings
from veilrec.training.export import write_export
from veilrec.training.options import PLANNED, Population
from veilrec.training.planning import forecast
from veilrec.training.run import Run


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


def plan(users: int, items: int, *, history_length: float = 50, **settings: Any) -> dict[str, Any]:
    """The noise, rounds and bytes per client that training would need. It reads no data.

    `settings` are those of `veilrec plan`, such as `epsilon=4`. `["estimate"]` says what is assumed.
    """
    population = parse(Population, {"users": users, "items": items, "history_length": history_length})
    parsed = parse(Settings, settings)
    if unused := sorted(parsed.model_fields_set - PLANNED):
        raise SettingsError(f"a plan takes no account of {unused[0]}; leave it out")
    return forecast(population, parsed)


def export(
    run: Run | str | Path,
    out: str | Path,
    *,
    public_catalogue: bool = False,
    not_private: bool = False,
    overwrite: bool = False,
) -> Run:
    """Write the part of a run that its guarantee covers to the folder `out`, which may be published.

    `load`, `recommend`, `similar` and `factors` accept that folder. A run that is not private is refused,
    unless `not_private` asks for an export that says so. `public_catalogue` declares that the items are
    public, for a run that took them from its data. `overwrite` replaces files that no export wrote.
    """
    opened = run.refreshed() if isinstance(run, Run) else Run.open(run)
    return write_export(
        opened, Path(out), public_catalogue=public_catalogue, not_private=not_private, overwrite=overwrite
    )
