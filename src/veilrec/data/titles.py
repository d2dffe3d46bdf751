"""Find catalogue items by title, for a history whose ids come from another service."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache

import polars as pl

from veilrec.data.dataset import Catalogue
from veilrec.data.names import USUAL_NAMES, simplify
from veilrec.data.table import Roles, Table

_YEAR = r"(?:1[89]|20)\d\d"
_DATED = re.compile(rf"(.*?)\s*(?:\(({_YEAR})\))?\s*", re.DOTALL)
_ASIDES = re.compile(r"(\s*\([^()]*\))+$")
_LATE_ARTICLE = re.compile(r"^(.*?), (the|an?|les?|la|l'|el|los|las|il|der|die|das)\s*(\(.*)?$")


class Titles:
    """Compares titles without case, accents or punctuation, and with `Thing, The` as `The Thing`."""

    def __init__(self, ids: tuple[str, ...], titles: tuple[str, ...], years: tuple[str, ...]) -> None:
        self._whole: dict[str, set[tuple[str, str, str]]] = defaultdict(set)
        self._short: dict[str, set[tuple[str, str, str]]] = defaultdict(set)
        for item, title, year in zip(ids, titles, years, strict=True):
            name, year = _dated(title, year)
            self._whole[_key(name)].add((item, name, year))
            self._short[_key(_ASIDES.sub("", name))].add((item, name, year))

    @staticmethod
    def of(catalogue: Catalogue) -> "Titles":
        columns, blank = catalogue.attributes, ("",) * len(catalogue)
        years = next((own for name, own in columns.items() if simplify(name) in USUAL_NAMES["year"]), blank)
        return _cached(catalogue.ids, columns.get("title", blank), years)

    def find(self, title: str, year: str = "") -> list[str]:
        """Every item that may be meant. One side may lack a part in brackets, such as another title."""
        name, year = _dated(title, year)
        whole, short = _key(name), _key(_ASIDES.sub("", name))
        if not short:
            return []
        alike = {*self._whole.get(whole, ()), *self._short.get(whole, ()), *self._whole.get(short, ())}
        found = [own for own in alike if not year or own[2] in (year, "")]
        exact = [own for own in found if own[1:] == (name, year)]
        return [own[0] for own in exact or found]


_cached = lru_cache(maxsize=1)(Titles)


def _dated(title: str, year: str) -> tuple[str, str]:
    name, own = _DATED.fullmatch(title.strip()).groups()  # type: ignore[union-attr]
    return name, own or (year[:4] if re.match(r"\d{4}\b", year) else "")


def _key(name: str) -> str:
    plain = unicodedata.normalize("NFKD", _LATE_ARTICLE.sub(r"\2 \1 \3", name.casefold()))
    # Only Latin accents go: in other scripts a mark makes another word.
    return re.sub(r"[\s!-/:-@\[-`{-~\u0300-\u036f\u2010-\u2027]", "", plain.replace("&", "and"))


def id_or_title(given: str, catalogue: Catalogue, year: str = "") -> str:
    """The id meant by an id or a title. What matches no one item comes back as no id of the catalogue."""
    if given in catalogue.positions or given.isdigit() or "title" not in catalogue.attributes:
        return given
    found = Titles.of(catalogue).find(given, year)
    return _only(found, given) if found else given


def _only(found: list[str], title: str) -> str:
    if len(found) == 1 or not title:
        return "".join(found)
    return f"{title} ({len(found)} items have this title)" if found else f"{title} (no such title)"


def with_catalogue_ids(table: Table, roles: Roles, catalogue: Catalogue) -> tuple[Table, Roles]:
    """The table with titles turned into ids, where its own ids are not the catalogue's."""
    if "title" not in catalogue.attributes or not len(table):
        return table, roles
    item, title, year = roles["item"], table.find("title"), table.find("year")
    if not table.header:
        year = next(
            (at for at in range(item + 1, len(table.columns)) if table.mostly(at, f"^{_YEAR}$")), None
        )
    if title == roles.get("user"):
        title = None
    rows = pl.select(
        id=table.text(item),
        title=pl.lit("") if title is None else table.text(title),
        year=pl.lit("") if year is None else table.text(year),
    )
    distinct = rows.unique()
    if title is None:
        ids = [id_or_title(own, catalogue, year) for own, _, year in distinct.iter_rows()]
        meant = _spread(distinct.with_columns(meant=pl.Series(ids)), rows)["meant"]
        by_title = False
    else:
        users = table.text(roles["user"]) if "user" in roles else pl.Series([""] * len(table))
        found = _spread(_looked_up(distinct, catalogue), rows).with_columns(user=users)
        by_id = found.select(_same_ids() & (title != item)).to_series()
        meant = found["id"].zip_with(by_id & (found["id"] != ""), found["meant"])
        by_title = not by_id.all()
    if meant.equals(rows["id"]):
        return table, roles
    column = title if title is not None and by_title else item
    columns = [meant if at == column else own for at, own in enumerate(table.columns)]
    return replace(table, columns=columns, notes=(*table.notes, "matched by title")), roles | {"item": column}


def _spread(distinct: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    return rows.join(distinct, on=rows.columns, how="left", maintain_order="left")


def _looked_up(distinct: pl.DataFrame, catalogue: Catalogue) -> pl.DataFrame:
    titles = Titles.of(catalogue)
    found = [(own, name, titles.find(name, year)) for own, name, year in distinct.iter_rows()]
    return distinct.with_columns(
        meant=pl.Series([_only(meant, name) for _, name, meant in found]),
        known_id=pl.Series([own in catalogue.positions for own, _, _ in found]),
        known_title=pl.Series([bool(meant) for _, _, meant in found]),
        agree=pl.Series([own in meant for own, _, meant in found]),
    )


def _same_ids() -> pl.Expr:
    """Another service's numbers can be ids of the catalogue by chance, so each user's own titles vote."""
    ids, titles = pl.col("known_id"), pl.col("known_title")
    agree, votes = pl.col("agree").sum(), (ids & titles).sum()
    tied = ids.sum() >= titles.sum().clip(1)
    return pl.when(2 * agree == votes).then(tied).otherwise(2 * agree > votes).over("user")
