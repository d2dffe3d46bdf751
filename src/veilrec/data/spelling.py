"""Ids and group names are compared as spelt, so one that has been respelt on its way must be caught."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from veilrec.errors import DataError

_WHOLE_NUMBER = re.compile(r"(\d+|\d{1,3}([ ,.']\d{3})+)([.,]00?)?")
# Among many unmatched ids, a few resemble another by chance.
_TELLING_SHARE = 0.01


def check_same_ids(source: str, ids: Iterable[str], known: tuple[str, ...]) -> None:
    """Refuse ids that miss the `known` ones by their spelling alone, as 7, 007 and 7.0 do."""
    given = set(ids)
    strangers = given.difference(known)
    # As many as could be respelt: ids that only this side has, or only the other.
    unmatched = min(len(strangers), len(known) - len(given) + len(strangers))
    if not unmatched:
        return
    spelt = _by_plain_form(known)
    twins = {own: twin for own in strangers if (twin := spelt.get(_plain_form(own))) and twin not in given}
    if len(twins) > _TELLING_SHARE * unmatched:
        own, twin = min(twins.items())
        raise DataError(
            f"{source} has the id {own!r} where the other data has {twin!r} ({len(twins):,} such in all); "
            "spell them alike, and in a spreadsheet import ids as text"
        )


def check_one_spelling(source: str, column: str, names: Iterable[str]) -> None:
    """Refuse group names such as F and f, which would be counted as two groups."""
    first: dict[str, str] = {}
    for name in sorted(set(names)):
        if (other := first.setdefault(name.casefold(), name)) != name:
            raise DataError(f"{column} is spelt both {other!r} and {name!r} in {source}; use one spelling")


@lru_cache(maxsize=1)
def _by_plain_form(ids: tuple[str, ...]) -> dict[str, str]:
    return {_plain_form(own): own for own in ids}


def _plain_form(own: str) -> str:
    text = unicodedata.normalize("NFKC", own)
    number = _WHOLE_NUMBER.fullmatch(text)
    return (re.sub(r"\D", "", number[1]) if number else text).lstrip("0")
