"""A user's list, made where their history is."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from veilrec.client.explanation import moves, reasons
from veilrec.client.ranking import Ranker
from veilrec.data.dataset import Catalogue, Dataset
from veilrec.privacy.users import Users
from veilrec.storage import write_atomically

# What a spreadsheet would run. Ids such as -a1 or @ada call nothing, and stay as they are spelt.
_FORMULA_ID = r"^(\s*(?:=|[-+@].*[(|!]))"
_FORMULA_TEXT = r"^(\s*[-=+@])"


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
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    guarded = [
        pl.col(name).str.replace(
            _FORMULA_ID if name in ("user", "item", "because_items") else _FORMULA_TEXT, "'$1"
        )
        for name, kind in frame.schema.items()
        if kind == pl.String
    ]
    return frame.with_columns(guarded).write_csv()


def write_frame(frame: pl.DataFrame, path: Path) -> None:
    """Parquet if the name says so, and otherwise CSV."""
    if path.suffix.lower() == ".parquet":
        buffer = io.BytesIO()
        frame.write_parquet(buffer)
        write_atomically(path, buffer.getvalue())
    else:
        write_atomically(path, csv_text(frame).encode())


def _because(catalogue: Catalogue, causes: list[int]) -> str:
    if not causes:
        return "Not drawn from your history"
    titles = catalogue.attributes.get("title", catalogue.ids)
    return "You have " + "; ".join(titles[at] or catalogue.ids[at] for at in causes)


def _pick(labels: tuple[str, ...], positions: np.ndarray) -> pl.Series:
    if len(positions) < len(labels):
        return pl.Series([labels[position] for position in positions.tolist()], dtype=pl.String)
    return pl.Series(labels, dtype=pl.String).gather(positions)
