"""What a device's owner does with their own data. None of it needs the network."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from math import isfinite
from numbers import Real
from pathlib import Path

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from veilrec.client.features import with_item_table
from veilrec.client.lists import list_frame, with_attributes
from veilrec.client.options import RecommendOptions
from veilrec.client.ranking import Ranker
from veilrec.client.store import CLOCK_SECONDS, TICKS, Store
from veilrec.data.dataset import Dataset
from veilrec.data.interactions import SOLE_USER
from veilrec.data.load import load_histories
from veilrec.data.options import DataOptions
from veilrec.errors import DataError, SettingsError

_COLUMNS = "user", "item", "liked", "time"


def add(
    store: Store,
    history: Path | None,
    items: list[str],
    attributes: list[str],
    options: DataOptions,
    times: Sequence[float | datetime] | None = None,
) -> str:
    """Returns a line on what was read."""
    if (history and items) or not (history or items or attributes):
        raise SettingsError("give a history file, or --item, or --attribute")
    if not history and store.home.keys.users > 1:
        raise SettingsError("this node holds several users, so it needs a file that names them")
    federation = store.home.federation
    options = options.as_trained({"min_rating": federation.min_rating})
    if times is None:
        new = store.read(history or items, options, None if history else _present(store))
    else:
        new = store.read(_timed(items, times), options)
    if (history or items) and not (new.matrix.nnz or (new.unliked is not None and new.unliked.nnz)):
        raise DataError(f"nothing to add from {new.description}")
    store.add(with_attributes(new, attributes))
    return f"Read {new.description}"


def _timed(items: list[str], times: Sequence[float | datetime]) -> pl.DataFrame:
    seconds = [own.timestamp() if isinstance(own, datetime) else own for own in times]
    if (
        not items
        or len(seconds) != len(items)
        or not all(isinstance(own, Real) and isfinite(own) for own in seconds)
    ):
        raise SettingsError("times needs a datetime or a number of seconds for each item")
    return pl.DataFrame({"user": SOLE_USER, "item": items, "timestamp": np.array(seconds, float)})


def _present(store: Store) -> float:
    """Now, in the unit of a history's clock. If its times are no clock's, the step after the last."""
    times = store.dataset(everything=True).times
    if times is None or store.home.federation.protocol.period_days:
        return time.time()
    latest = float(np.nanmax(times))
    for ticks in TICKS:
        if CLOCK_SECONDS[0] <= latest / ticks < CLOCK_SECONDS[1]:
            return max(time.time() * ticks, float(np.nextafter(latest, np.inf)))
    return latest + 1


def recommend(store: Store, options: RecommendOptions) -> pl.DataFrame:
    catalogue = with_item_table(store.home.federation.catalogue, options, new_items=True)
    ranker, stored = Ranker.of(store.model(), catalogue, options), store.dataset()
    if retired := list(store.home.federation.retired):
        blocked = np.isin(np.arange(len(catalogue)), retired)
        ranker = replace(ranker, blocked=blocked if ranker.blocked is None else blocked | ranker.blocked)
    histories = load_histories(stored if stored.users else [], catalogue)
    return list_frame(histories, ranker, options.top, explain=options.explain)


def export(data: Dataset) -> pl.DataFrame:
    """One row for each interaction, with its user's attributes. A user with none has a row with no item.

    There is a column `liked` if anything is not, and a column `time` if any is known.
    """
    people = {f"user {name}" if name in _COLUMNS else name: own for name, own in data.user_attributes.items()}
    columns = {name: pl.Series(own, dtype=pl.String) for name, own in {"user": data.users, **people}.items()}

    def rows_of(matrix: csr_array) -> pl.DataFrame:
        owners = np.repeat(np.arange(len(data.users)), np.diff(matrix.indptr))
        items = pl.Series(data.catalogue.ids).gather(matrix.indices)
        return pl.DataFrame({"user": columns["user"].gather(owners), "item": items})

    rows = rows_of(data.matrix)
    if data.times is not None:
        rows = rows.with_columns(time=pl.Series(data.times, nan_to_null=True))
    if data.unliked is not None and data.unliked.nnz:
        seen = rows_of(data.unliked).with_columns(liked=0)
        rows = pl.concat([rows.with_columns(liked=1), seen], how="diagonal")
    joined = pl.DataFrame(columns).join(rows, on="user", how="left", maintain_order="left_right")
    return joined.select(*rows.columns, *people)
