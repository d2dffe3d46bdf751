"""Public data sets as they are published: which file is which, and what their columns mean."""

from dataclasses import dataclass, replace
from typing import cast

import polars as pl

from veilrec.data.files import Location, contents, plain_name
from veilrec.data.table import Table
from veilrec.errors import DataError

# Interactions, user table and item table.
FOLDERS = (
    ("u.data", "u.user", "u.item"),
    ("ratings.dat", "users.dat", "movies.dat"),
    ("ratings.csv", "users.csv", "movies.csv"),
    ("user_artists.dat", "", "artists.dat"),
)
TABLE_SUFFIXES = (".csv", ".tsv", ".dat", ".data", ".txt", ".parquet")
GENRE_FLAGS = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy Film-Noir Horror "
    "Musical Mystery Romance Sci-Fi Thriller War Western"
)
HEADERS = {
    "u.user": "user age gender occupation zip_code",
    "u.item": f"item title release_date video_release_date url {GENRE_FLAGS}",
    "users.dat": "user gender age occupation zip_code",
    "movies.dat": "item title genres",
}


@dataclass(frozen=True)
class Folder:
    interactions: Location
    users: Location | None = None
    items: Location | None = None


def recognise(folder: Location) -> Folder:
    files = {plain_name(entry): entry for entry in contents(folder).values() if entry.is_file()}
    stems = [name.removesuffix(".inter") for name in files if name.endswith(".inter")]
    recbole = [(f"{stem}.inter", f"{stem}.user", f"{stem}.item") for stem in stems if len(stems) == 1]
    for interactions, users, items in (*FOLDERS, *recbole):
        if interactions in files:
            return Folder(files[interactions], files.get(users), files.get(items))
    tables = [name for name in files if name.endswith(TABLE_SUFFIXES) and not name.startswith("readme")]
    if len(tables) == 1:
        return Folder(files[tables[0]])
    raise DataError(f"{folder} is not a MovieLens, RecBole or Last.fm folder; name the file to read")


def published_encoding(path: Location) -> str:
    """Book-Crossing and MovieLens 100K and 1M come in latin-1. 10M, which has tags.dat, comes in UTF-8."""
    name = plain_name(path)
    one_million = name == "movies.dat" and "tags.dat" not in contents(cast(Location, path.parent))
    return "latin-1" if one_million or name in ("u.item", "bx-book-ratings.csv") else "utf-8"


def with_published_header(table: Table, path: Location) -> Table:
    """Name the columns of a MovieLens table, and turn 100K's genre flags into one list."""
    name = plain_name(path)
    header = HEADERS.get(name, "").split()
    if table.header or len(header) != len(table.columns):
        return table
    if name != "u.item":
        return replace(table, header=header)
    flags = [
        pl.when(column == "1").then(pl.lit(genre))
        for genre, column in zip(header[6:], table.columns[6:], strict=True)
    ]
    genres = pl.select(pl.concat_str(flags, separator="|", ignore_nulls=True)).to_series()
    return replace(table, columns=[*table.columns[:3], genres], header=[*header[:3], "genres"])
