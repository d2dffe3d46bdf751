"""Public data sets as they are published: which file is which, and what their columns mean."""

import re
from dataclasses import replace
from typing import cast

import polars as pl

from veilrec.data.files import Location, contents, plain_name, read_bytes, read_text
from veilrec.data.table import Table
from veilrec.errors import DataError

# Interactions, user table and item tables.
FOLDERS = (
    ("u.data", "u.user", "u.item"),
    ("ratings.dat", "users.dat", "movies.dat"),
    ("ratings.csv", "users.csv", "items.csv", "movies.csv", "books.csv"),
    ("user_artists.dat", "", "artists.dat"),
    ("bx-book-ratings.csv", "bx-users.csv", "bx-books.csv"),
)
TABLE_SUFFIXES = (".csv", ".tsv", ".dat", ".data", ".txt", ".parquet", ".jsonl", ".xlsx")
GENRE_FLAGS = (
    "unknown Action Adventure Animation Children's Comedy Crime Documentary Drama Fantasy Film-Noir Horror "
    "Musical Mystery Romance Sci-Fi Thriller War Western"
)
# By a file's name and number of columns.
HEADERS = {
    ("u.user", 5): "user age gender occupation zip_code",
    ("u.item", 24): f"item title release_date video_release_date url {GENRE_FLAGS}",
    ("users.dat", 5): "user gender age occupation zip_code",
    ("users.dat", 2): "user twitter_id",
    ("movies.dat", 3): "item title genres",
}
AMAZON_USER, AMAZON_ITEM = r"^A[0-9A-Z]{8,}$", r"^(B[0-9A-Z]{9}|\d{9}[\dX])$"
IMDB_NUMBER = r"^\d{7,8}\b"
# What the first line of a layout looks like.
UNREAD = {
    r"^\d+:\s*$": "blocks of rows under `ID:` lines, as in the Netflix Prize",
    r"^\w+/\w+: ": "blocks of `name: value` lines, as in Amazon's reviews of 2013",
    r"^\S+( \d+:[\d.]+){2,}\s*$": "`index:value` pairs, as in libsvm",
    r"^%%MatrixMarket": "a Matrix Market matrix",
    r"^\s*<[?!a-zA-Z]": "XML or HTML",
    r"""^\s*(\[?\s*\{\s*["']|[\[{]\s*$)""": "JSON (JSON Lines is read if its name ends in .jsonl)",
}


def recognise(folder: Location) -> tuple[Location, Location | None, Location | None]:
    """The folder's interactions, user table and item table."""
    files = {plain_name(entry): entry for entry in contents(folder).values() if entry.is_file()}
    stems = [name.removesuffix(".inter") for name in files if name.endswith(".inter")]
    recbole = [(f"{stem}.inter", f"{stem}.user", f"{stem}.item") for stem in stems if len(stems) == 1]
    for interactions, users, *items in (*FOLDERS, *recbole):
        if interactions in files:
            item_table = next((files[name] for name in items if name in files), None)
            return files[interactions], files.get(users), item_table
    tables = [name for name in files if name.endswith(TABLE_SUFFIXES) and not name.startswith("readme")]
    if len(tables) == 1:
        return files[tables[0]], None, None
    raise DataError(
        f"{folder} is not a MovieLens or other known folder, and has no ratings.csv; name the file to read"
    )


def published_text(path: Location, encoding: str | None) -> str:
    """Book-Crossing and MovieLens 100K and 1M come in latin-1, and the first escapes with backslashes."""
    name = plain_name(path)
    if name in FOLDERS[-1]:
        text = read_text(path, encoding or "latin-1")
        return re.sub(r'\\(["\\])', lambda found: found[1].replace('"', '""'), text)
    latin = name == "u.item" or (name == "movies.dat" and _is_one_million(path))
    return read_text(path, encoding or ("latin-1" if latin else "utf-8"))


def _is_one_million(movies: Location) -> bool:
    """MovieLens 10M has tags.dat beside its movies.dat, and MovieTweetings has IMDb's numbers in it."""
    tagged = "tags.dat" in contents(cast(Location, movies.parent))
    return not tagged and not re.match(IMDB_NUMBER.encode(), read_bytes(movies))


def refuse_unread(lines: pl.Series, source: str) -> None:
    for pattern, layout in UNREAD.items():
        if lines.head(1).str.contains(pattern).any():
            raise DataError(f"{source} holds {layout}, which is not read; write a row for each user and item")


def with_published_header(table: Table, path: Location) -> Table:
    """Name the columns of a known table that has no header, and turn 100K's genre flags into one list."""
    name, width = plain_name(path), len(table.columns)
    if table.header or width < 2:
        return table
    if name == "ratings.dat" and table.mostly(1, IMDB_NUMBER):
        # MovieTweetings' scale starts at 0.
        return replace(table, zeros="liked")
    # Amazon's ratings have the user first in 2014, and the item first in 2018.
    for user, item, names in ((0, 1, "user item"), (1, 0, "item user")):
        if width == 4 and table.mostly(user, AMAZON_USER) and table.mostly(item, AMAZON_ITEM):
            return replace(table, header=[*names.split(), "rating", "time"])
    if not (header := HEADERS.get((name, width), "").split()):
        return table
    if name == "movies.dat" and table.mostly(0, IMDB_NUMBER):
        # Nobody should have to edit MovieTweetings' table if it lists a film twice.
        first = table.columns[0].is_first_distinct()
        return Table(table.source, [column.filter(first) for column in table.columns], header)
    if name != "u.item":
        return replace(table, header=header)
    flags = [
        pl.when(column == "1").then(pl.lit(genre))
        for genre, column in zip(header[6:], table.columns[6:], strict=True)
    ]
    genres = pl.select(pl.concat_str(flags, separator="|", ignore_nulls=True)).to_series()
    return replace(table, columns=[*table.columns[:3], genres], header=[*header[:3], "genres"])
