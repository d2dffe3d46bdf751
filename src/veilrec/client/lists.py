"""A user's list, made where their history is."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from veilrec.client.explanation import moves, reasons
from veilrec.client.ranking import Ranker
from veilrec.data.dataset import Catalogue, Dataset
from veilrec.errors import SettingsError
from veilrec.privacy.users import Users
from veilrec.screen import Exact
from veilrec.storage import write_atomically

# How a cell starts if a spreadsheet would run it. Some take the full-width signs too.
_FORMULA = r"^[\s\x00-\x1f]*[-=+@\uff0d\uff1d\uff0b\uff20]"
# Ids such as -5, -a1 or @ada hold no operator and no call, and stay as they are spelt.
_PLAIN_ID = r"^[-+@][\w.]*$"
_ID_COLUMNS = ("user", "item", "because_items")


def list_frame(histories: Dataset, ranker: Ranker, count: int, *, explain: bool = False) -> pl.DataFrame:
    """The columns `user`, `rank`, `item` and `score`, and `title` if the catalogue has titles.

    `explain` adds `because`, `because_items` (ids, joined by "|") and `moved`.
    """
    catalogue, everyone = histories.catalogue, Users.from_dataset(histories)
    lists = ranker.lists(everyone, count, trace=explain)
    users, places = np.nonzero(lists.items >= 0)
    named = item_columns(catalogue, lists.items[users, places])
    columns = {
        "user": _pick(histories.users, users),
        "rank": places + 1,
        "item": named.pop("item"),
        "score": lists.scores[users, places],
        **named,
    }
    if explain:
        causes = [
            [at for at in own if at >= 0] for own in reasons(ranker, everyone, lists)[users, places].tolist()
        ]
        columns["because"] = pl.Series([_because(catalogue, own) for own in causes], dtype=pl.String)
        columns["because_items"] = pl.Series(
            ["|".join(catalogue.ids[at] for at in own) for own in causes], dtype=pl.String
        )
        columns["moved"] = pl.Series(moves(lists), dtype=pl.String)
    return pl.DataFrame(columns)


def item_columns(catalogue: Catalogue, items: np.ndarray) -> dict[str, Any]:
    """`item`, and `title` if the catalogue has titles."""
    columns = {"item": catalogue.ids, "title": catalogue.attributes.get("title")}
    return {name: _pick(labels, items) for name, labels in columns.items() if labels}


def csv_text(frame: pl.DataFrame) -> str:
    """A cell or a column's name that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = [name for name, kind in frame.schema.items() if kind == pl.String]
    cells = frame.with_columns(_as_text(frame[name], ids=name in _ID_COLUMNS) for name in text)
    header = pl.DataFrame([_as_text(pl.Series(frame.columns)).to_list()], orient="row")
    return Exact(header.write_csv(include_header=False) + cells.write_csv(include_header=False))


def write_frame(frame: pl.DataFrame, path: Path) -> None:
    """Parquet if the name says so, and otherwise CSV. Only the owner can read it."""
    if path.suffix.lower() == ".parquet":
        buffer = io.BytesIO()
        frame.write_parquet(buffer)
        write_atomically(path, buffer.getvalue(), secret=True)
    else:
        write_atomically(path, csv_text(frame).encode(), secret=True)


def _as_text(cells: pl.Series, *, ids: bool = False) -> pl.Series:
    formulas = cells.str.contains(_FORMULA)
    if ids:
        formulas &= ~cells.str.contains(_PLAIN_ID)
    return ("'" + cells).zip_with(formulas, cells).alias(cells.name) if formulas.any() else cells


def _because(catalogue: Catalogue, causes: list[int]) -> str:
    if not causes:
        return "Not drawn from your history"
    titles = catalogue.attributes.get("title", catalogue.ids)
    return "You have " + "; ".join(titles[at] or catalogue.ids[at] for at in causes)


def _pick(labels: tuple[str, ...], positions: np.ndarray) -> pl.Series:
    # A gather has a fixed cost that a short list would feel.
    if len(positions) < max(len(labels), 1000):
        return pl.Series([labels[position] for position in positions.tolist()], dtype=pl.String)
    return pl.Series(labels, dtype=pl.String).gather(positions)


def with_attributes(histories: Dataset, pairs: Sequence[str]) -> Dataset:
    """Gives every user each NAME=VALUE of `pairs`."""
    if not pairs:
        return histories
    given = {}
    for pair in pairs:
        name, _, value = map(str.strip, pair.partition("="))
        if not (name and value):
            raise SettingsError(f"cannot read --attribute {pair!r}; write NAME=VALUE, such as gender=F")
        given[name] = (value,) * len(histories.users)
    return replace(histories, user_attributes=histories.user_attributes | given)
