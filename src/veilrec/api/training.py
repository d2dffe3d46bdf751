"""Calls that make and publish a model."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Unpack, cast

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from veilrec.api import keywords, results
from veilrec.api.lists import load, recommend
from veilrec.client.lists import write_frame
from veilrec.data.split import Split
from veilrec.errors import SettingsError
from veilrec.evaluation.accuracy import Scores
from veilrec.options import Options, parse
from veilrec.progress import Progress
from veilrec.simulations.audit import audit_split
from veilrec.simulations.experiment import experiment
from veilrec.simulations.options import AuditSettings, Settings, SplitSettings, TrainSettings
from veilrec.training.export import write_export
from veilrec.training.folder import check_new_file, check_output, inputs_of
from veilrec.training.options import PLANNED, Population
from veilrec.training.planning import forecast
from veilrec.training.run import Run

Config = str | Path | Mapping[str, Any] | None
"""A TOML file or a dict of settings. Keywords win over it. A plugin's own options can go here."""

_DEMO_DATA = "synthetic:users=1500,items=200,rows=45000"


def configured(kind: type[Options], settings: Mapping[str, Any], config: Config) -> Options:
    if isinstance(config, Mapping):
        return parse(kind, {**config, **settings})
    return parse(kind, settings, config)


def train(
    data: Any,
    out: str | Path | None = None,
    *,
    per_user: str | Path | None = None,
    config: Config = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Unpack[keywords.Train],
) -> Run:
    """Train a model in a simulated federation, with each user as a client. Printing the run gives a summary.

    Args:
        data: A file, a folder, a known name such as "ml-1m", a data frame or a sparse matrix.
        out: The run's folder. An unfinished run there is resumed; a finished one needs `overwrite`.
        per_user: A CSV or Parquet file for each user's exact metrics, which only its owner can read.
        config: A TOML file or a dict of settings, which may hold a plugin's own. Keywords win over it.
        settings: The options of `veilrec train`. `epsilon` is each user's budget, and `seed` voids it.

    >>> veilrec.train("synthetic", epsilon=4).result["privacy"]["epsilon"]
    """
    parsed, folder = configured(TrainSettings, settings, config), None if out is None else Path(out)
    check_per_user(per_user, parsed, data, config, folder=folder, overwrite=overwrite)
    with (
        Progress(quiet) as progress,
        experiment(data, folder, parsed, progress, overwrite=overwrite) as begun,
    ):
        outcome = begun.run(progress)
        scores = begun.scores(outcome, parsed)
        run = begun.finish(outcome, scores=scores)
    write_per_user(per_user, begun.split, scores)
    return run


def check_per_user(
    file: str | Path | None,
    parsed: SplitSettings,
    *inputs: object,
    folder: Path | None = None,
    overwrite: bool,
) -> None:
    """Before the work. The file may lie in a `folder` that the work will make."""
    if file is None:
        return
    path = Path(file)
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise SettingsError(f"--per-user names a .csv or .parquet file, and {path} is neither")
    if parsed.test is not None and parsed.test.lower() == "none":
        raise SettingsError("--per-user needs test rows; leave out --test none")
    check = check_output if folder and path.resolve().parent == folder.resolve() else check_new_file
    check(path, inputs_of(parsed, *inputs), overwrite=overwrite, option="--per-user")


def write_per_user(file: str | Path | None, split: Split, scores: Mapping[str, Scores]) -> None:
    """A row for each method and each user who has test rows."""
    if file is None:
        return
    frames = [
        pl.DataFrame({"user": split.train.users, "method": name})
        .with_columns(
            train_rows=np.diff(split.train.matrix.indptr),
            test_rows=np.diff(csr_array(split.test).indptr),
            **own.by_user,
        )
        .filter(pl.col("test_rows") > 0)
        for name, own in scores.items()
    ]
    write_frame(pl.concat(frames) if frames else pl.DataFrame(schema=["user", "method"]), Path(file))


def plan(
    users: int,
    items: int,
    *,
    history_length: float = 50,
    config: Config = None,
    **settings: Unpack[keywords.Plan],
) -> results.Plan:
    """The noise, rounds and bytes per client that training would need. `["estimate"]` says what is assumed.

    Args:
        users, items, history_length: The people, the catalogue and a typical history. No data is read.
        config, settings: The options of `veilrec plan`, given as for `train`.

    >>> veilrec.plan(50_000, 3_000, epsilon=2)
    """
    population = parse(Population, {"users": users, "items": items, "history_length": history_length})
    parsed = configured(Settings, settings, config)
    if unused := sorted(parsed.model_fields_set - PLANNED):
        raise SettingsError(f"a plan takes no account of {unused[0]}; leave it out")
    return cast(results.Plan, forecast(population, parsed))


def export(
    run: Run | str | Path,
    out: str | Path,
    *,
    public_catalogue: bool = False,
    not_private: bool = False,
    overwrite: bool = False,
) -> Run:
    """Write the part of a run that its guarantee covers, which may be published.

    Args:
        out: The folder, which `load`, `recommend`, `similar` and `factors` accept.
        public_catalogue: Declare that the items are public, for a run that took them from its data.
        not_private: Export a run that is not private, with a warning. Otherwise it is refused.
        overwrite: Replace files that no export wrote.

    >>> veilrec.export("run", "published")
    """
    opened = run.refreshed() if isinstance(run, Run) else load(run)
    return write_export(
        opened, Path(out), public_catalogue=public_catalogue, not_private=not_private, overwrite=overwrite
    )


class Demo(NamedTuple):
    run: Run
    audit: results.Audit
    history: list[str]
    lists: pl.DataFrame


def demo(out: str | Path | None = None, *, overwrite: bool = False, quiet: bool = False) -> Demo:
    """Train on synthetic data, audit the model, and recommend to a new user.

    Args:
        out: The run's folder. Default: a new temporary one.

    >>> veilrec.demo().lists
    """
    folder = Path(out or tempfile.mkdtemp(prefix="veilrec-demo-"))
    with Progress(quiet) as progress:
        # The audit needs the test items, and a stored run holds none.
        with experiment(_DEMO_DATA, folder, Settings(), progress, overwrite=overwrite) as begun:
            run = begun.finish(begun.run(progress))
        audit = audit_split(run, begun.split, AuditSettings(), progress, scored="run")
    liked = [run.catalogue.ids[item] for item in run.model.popularity.argsort()[::-1][5:8]]
    return Demo(run, cast(results.Audit, audit), liked, recommend(run, liked, top=5, explain=True))
