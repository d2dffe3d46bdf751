"""A user's list, made where their history is."""

import io
from pathlib import Path

import numpy as np
import polars as pl

from veilrec.data.dataset import Dataset
from veilrec.storage import write_atomically

# What a spreadsheet would run. Ids such as -a1 or @ada call nothing, and stay as they are spelt.
_FORMULA_ID = r"^(\s*(?:=|[-+@].*[(|!]))"
_FORMULA_TEXT = r"^(\s*[-=+@])"


def list_frame(histories: Dataset, items: np.ndarray, scores: np.ndarray) -> pl.DataFrame:
    """The columns `user`, `rank`, `item` and `score`, and `title` if the catalogue has titles."""
    users, places = np.nonzero(items >= 0)
    catalogue, chosen = histories.catalogue, items[users, places]
    columns = {
        "user": _pick(histories.users, users),
        "rank": places + 1,
        "item": _pick(catalogue.ids, chosen),
        "score": scores[users, places],
    }
    if titles := catalogue.attributes.get("title"):
        columns["title"] = _pick(titles, chosen)
    return pl.DataFrame(columns)


def csv_text(frame: pl.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    guarded = [
        pl.col(name).str.replace(_FORMULA_ID if name in ("user", "item") else _FORMULA_TEXT, "'$1")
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


def _pick(labels: tuple[str, ...], positions: np.ndarray) -> pl.Series:
    if len(positions) < len(labels):
        return pl.Series([labels[position] for position in positions.tolist()], dtype=pl.String)
    return pl.Series(labels, dtype=pl.String).gather(positions)
