"""Calls that use a model."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import polars as pl

from veilrec.api import keywords
from veilrec.client.features import with_item_table
from veilrec.client.lists import list_frame, with_attributes, write_frame
from veilrec.client.options import ListOptions, RecommendOptions
from veilrec.client.overview import main_factors, similar_items
from veilrec.client.ranking import Ranker
from veilrec.data.dataset import Dataset
from veilrec.data.load import load_histories
from veilrec.data.options import DataOptions
from veilrec.errors import DataError, RefusedError, SettingsError
from veilrec.evaluation.health import risk_for
from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.training.run import Run
from veilrec.training.summary import held_back

_LIST_COLUMNS = ["user", "rank", "item", "score", "title", "because", "because_items", "moved"]


def load(run: Run | str | Path) -> Run:
    """Open a run folder or an export.

    >>> print(veilrec.load("run"))
    """
    return run if isinstance(run, Run) else Run.open(run)


def recommend(
    run: Run | str | Path,
    history: Any = None,
    *,
    attribute: Sequence[str] = (),
    out: str | Path | None = None,
    overwrite: bool = False,
    quiet: bool = True,
    **options: Unpack[keywords.Recommend],
) -> pl.DataFrame:
    """Each user's best unseen items, as the columns `user`, `rank`, `item` and `score`.

    Args:
        history: A file, a data frame, a sparse matrix, or one user's list, array or Series of item ids or
            titles, oldest first. It is read as the run's data was, so an item rated below the run's
            `min_rating` is seen but not liked. Items that the model lacks bring a warning, or a `DataError`
            if it lacks them all.
        attribute: NAME=VALUE for every user, for an adversarial Mult-VAE. The table `users` gives each one's.
        out: A .csv or .parquet file for the lists. One that holds anything else needs `overwrite`.
        options: Those of `veilrec recommend`. `candidates` can be a list of ids. Nothing is sent anywhere.

    >>> veilrec.recommend("run", ["12", "40"], top=5, explain=True)
    """
    parsed, opened = parse(RecommendOptions, options), load(run)
    if out:
        # Its file locks are slow to import, and a list for the screen needs none.
        from veilrec.training.folder import check_new_file, inputs_of

        check_new_file(Path(out), inputs_of(parsed, history), overwrite=overwrite, own=_has_lists(Path(out)))
    parsed = parsed.as_trained(opened.result.get("settings", {}))
    if history is None and not parsed.opt_out:
        raise SettingsError("give a history with --history, or --opt-out for a list that uses none")
    if not parsed.opt_out and (reason := held_back(opened.result)):
        raise RefusedError(f"this run's model was held back: {reason}; --opt-out lists the popular items")
    catalogue = with_item_table(opened.catalogue, parsed, new_items=True)
    ranker = Ranker.of(opened.model, catalogue, parsed)
    histories = load_histories([] if history is None else history, catalogue, parsed)
    if histories.description.unmatched and not parsed.opt_out:
        _report_misses(histories, opened, warn=quiet)
    histories = with_attributes(histories, [attribute] if isinstance(attribute, str) else attribute)
    lists = list_frame(histories, ranker, parsed.top, explain=parsed.explain)
    if not quiet:
        progress = Progress(quiet)
        if history is not None:
            progress.say(f"Read {histories.description}")
        if parsed.items and catalogue == opened.catalogue:
            progress.say("--items changes no item of the model")
        for caveat in _caveats(lists, histories, ranker, parsed):
            progress.say(caveat)
    if out:
        write_frame(lists, Path(out))
    return lists


def _has_lists(path: Path) -> bool:
    names = []
    if path.is_file() and path.suffix.lower() == ".parquet":
        with suppress(pl.exceptions.PolarsError):
            names = list(pl.read_parquet_schema(path.read_bytes()))
    elif path.is_file():
        with path.open(encoding="utf-8", errors="replace") as file:
            names = file.readline(200).rstrip("\n").split(",")
    return names[:4] == _LIST_COLUMNS[:4] and set(names) <= set(_LIST_COLUMNS)


def _report_misses(histories: Dataset, run: Run, *, warn: bool) -> None:
    """Unless it is told, nobody can see that a list is only the popular one."""
    read, cause = histories.description, ""
    if run.result.get("privacy", {}).get("catalogue") == "selected":
        cause = ". This private run names only common items; train with --items or --public-catalogue for all"
    if not histories.matrix.nnz and not (histories.unliked is not None and histories.unliked.nnz):
        raise DataError(
            f"no item of {read.source} is known to the model, whose ids are like {run.catalogue.ids[0]!r}: "
            f"{read.misses}; --opt-out lists the popular items{cause}"
        )
    if warn:
        warnings.warn(f"items of {read.source} that were not matched: {read.misses}{cause}", stacklevel=3)


def _caveats(lists: pl.DataFrame, histories: Dataset, ranker: Ranker, options: ListOptions) -> Iterator[str]:
    users, catalogue, model = len(histories.users), histories.catalogue, ranker.model
    if not options.opt_out and (blank := (np.diff(histories.matrix.indptr) == 0).sum()):
        yield f"{blank:,} of {users:,} users like no known item, so their lists are not personal"
    if model.attribute and (blind := (model.groups_of(histories.user_attributes, users) < 0).sum()):
        yield (
            f"{blind:,} of {users:,} users have no {model.attribute} that the model knows, "
            "so their lists use the history alone; see --users and --attribute"
        )
    if ranker.risk is not None and (risk := risk_for(catalogue, options)):
        unscored = lists["item"].is_in(list(compress(catalogue.ids, ~risk.scored))).sum()
        if unscored:
            yield f"{unscored:,} of {len(lists):,} recommendations have no risk score; {risk.rule}"
    if missing := users * options.top - len(lists):
        yield f"{missing:,} places are empty, as no item that is allowed could fill them"


def similar(
    run: Run | str | Path, item: object, *, top: int = 10, **options: Unpack[keywords.ItemTable]
) -> pl.DataFrame:
    """The `top` items most like the one whose id or title is `item`.

    Args:
        options: A table given as `items` adds features, and items newer than the model.

    >>> veilrec.similar("run", "12", top=5)
    """
    _require_positive(top=top)
    opened = load(run)
    catalogue = with_item_table(opened.catalogue, parse(DataOptions, options), new_items=True)
    return similar_items(opened.model, catalogue, str(item), top)


def factors(
    run: Run | str | Path, *, count: int = 5, top: int = 5, **options: Unpack[keywords.ItemTable]
) -> pl.DataFrame:
    """The model's `count` strongest factors, each with the `top` items at both of its ends.

    Args:
        options: A table given as `items` adds titles.

    >>> veilrec.factors("run", count=3)
    """
    _require_positive(count=count, top=top)
    opened = load(run)
    catalogue = with_item_table(opened.catalogue, parse(DataOptions, options), new_items=False)
    return main_factors(opened.model, catalogue, count, top)


def _require_positive(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise SettingsError(f"{name} cannot be {count}: it must be at least 1")
