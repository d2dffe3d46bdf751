"""The call that makes item vectors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import polars as pl

from veilrec.api import keywords
from veilrec.client.lists import write_frame
from veilrec.data import encoders
from veilrec.data.attributes import read_attributes
from veilrec.data.layouts import recognise
from veilrec.data.options import DataOptions, TableOptions, table_reading
from veilrec.errors import DataError, SettingsError
from veilrec.evaluation.fairness import column_named
from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.training.folder import check_new_file

_AT_ONCE = 16


def embed(
    items: Any,
    out: str | Path | None = None,
    *,
    model: str | Path | None = None,
    columns: Sequence[str] = (),
    overwrite: bool = False,
    quiet: bool = False,
    **options: Unpack[keywords.Reading],
) -> pl.DataFrame:
    """A vector for each item that has text or a picture, as the table that `item_vectors` takes.

    Args:
        items: An item table, a data folder that has one, or a folder of pictures named by id, as `42.jpg`.
        out: A .csv or .parquet file for the table.
        model: A model's folder, or its name on the Hugging Face hub, from which it is then downloaded.
            No item is sent anywhere. Default: all-MiniLM-L6-v2 for text, and DINOv2-small for pictures.
        columns: The columns to read, in order. Default: all that hold words.

    >>> veilrec.embed("items.csv", "vectors.parquet")  # doctest: +SKIP
    """
    reading = table_reading(parse(TableOptions, options))
    if out:
        if Path(out).suffix.lower() not in (".csv", ".parquet"):
            raise SettingsError(f"--out names a .csv or .parquet file, and {out} is neither")
        check_new_file(Path(out), [items], overwrite=overwrite)
    is_folder = isinstance(items, str | Path) and Path(items).is_dir()
    inputs: dict[str, Any] = encoders.item_pictures(Path(items)) if is_folder and not columns else {}
    encoder: Any
    if inputs:
        encoder, distinct = encoders.PictureEncoder(str(model or encoders.PICTURE_MODEL)), [*inputs.values()]
    else:
        inputs = _texts(_table_in(Path(items)) if is_folder else items, columns, reading)
        # Texts of like length need little padding.
        distinct = sorted(dict.fromkeys(inputs.values()), key=len)
        encoder = encoders.TextEncoder(str(model or encoders.TEXT_MODEL))
    found: dict[Any, np.ndarray] = {}
    with Progress(quiet) as progress:
        for start in range(0, len(distinct), _AT_ONCE):
            some = distinct[start : start + _AT_ONCE]
            found.update(zip(some, encoder(some), strict=True))
            progress.show(f"Embedding {len(inputs):,} items", len(found), len(distinct))
    vectors = np.array([found[own] for own in inputs.values()])
    names = [f"v{number + 1}" for number in range(vectors.shape[1])]
    table = pl.DataFrame(vectors, names, orient="row").insert_column(0, pl.Series("item", [*inputs]))
    if out:
        write_frame(table, Path(out))
    return table


def _table_in(folder: Path) -> Any:
    problem = DataError(f"{folder} has no item table, and no pictures named by id, such as 42.jpg")
    try:
        table = recognise(folder)[2]
    except DataError as error:
        raise problem from error
    if table is None:
        raise problem
    return table


def _texts(source: Any, columns: Sequence[str], reading: DataOptions) -> dict[str, str]:
    table = read_attributes(source, "item", reading)
    found = table.aligned(tuple(table.rows))
    chosen = [
        column_named(name, found, "items") for name in ([columns] if isinstance(columns, str) else columns)
    ]
    texts = encoders.item_texts({name: found[name] for name in chosen or found})
    if not texts:
        raise DataError(f"{table.source} has no column of words, such as a title or a description")
    return {item: text for item, text in zip(table.rows, texts, strict=True) if text}
