"""What a device's owner does with their own data. None of it needs the network."""

from pathlib import Path

import numpy as np
import polars as pl

from veilrec.client.attributes import with_attributes
from veilrec.client.device.store import Store
from veilrec.client.features import with_item_table
from veilrec.client.lists import list_frame
from veilrec.client.options import RecommendOptions
from veilrec.client.ranking import Ranker
from veilrec.data.dataset import Dataset
from veilrec.data.load import load_histories
from veilrec.data.options import DataOptions
from veilrec.errors import DataError, SettingsError


def add(
    store: Store, history: Path | None, items: list[str], attributes: list[str], options: DataOptions
) -> str:
    """Returns a line on what was read."""
    if (history and items) or not (history or items or attributes):
        raise SettingsError("give a history file, or --item, or --attribute")
    if not history and store.home.keys.users > 1:
        raise SettingsError("this node holds several users, so it needs a file that names them")
    new = load_histories(history or items, store.home.federation.catalogue, options)
    if (history or items) and not new.matrix.nnz:
        raise DataError(f"nothing to add from {new.description}")
    store.add(with_attributes(new, attributes))
    return f"Read {new.description}"


def recommend(store: Store, options: RecommendOptions) -> pl.DataFrame:
    catalogue = with_item_table(store.home.federation.catalogue, options, new_items=options.discover > 0)
    ranker, stored = Ranker.of(store.model(), catalogue, options), store.dataset()
    histories = load_histories(stored if stored.users else [], catalogue)
    return list_frame(histories, ranker, options.top, explain=options.explain)


def export(data: Dataset) -> pl.DataFrame:
    """One row for each interaction, with its user's attributes. A user with none has a row with no item."""
    people = {
        f"user {name}" if name in ("user", "item") else name: own
        for name, own in data.user_attributes.items()
    }
    columns = {name: pl.Series(own, dtype=pl.String) for name, own in {"user": data.users, **people}.items()}
    owners = np.repeat(np.arange(len(data.users)), np.diff(data.matrix.indptr))
    rows = pl.DataFrame(
        {
            "user": columns["user"].gather(owners),
            "item": pl.Series(data.catalogue.ids).gather(data.matrix.indices),
        }
    )
    joined = pl.DataFrame(columns).join(rows, on="user", how="left", maintain_order="left_right")
    return joined.select("user", "item", pl.exclude("user", "item"))
