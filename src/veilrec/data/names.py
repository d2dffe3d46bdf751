"""The usual names of columns, most telling first."""

import re


def _with_id(nouns: str) -> tuple[str, ...]:
    return tuple(noun + suffix for suffix in ("id", "idx", "") for noun in nouns.split())


LABELS = ("label", "clicked", "click", "isclick", "liked", "islike", "isrecommended", "votedup")
_COUNTS = ("weight", "plays", "playcount", "count", "clicks")
# What a 0 means where the column's name tells: Book-Crossing and Goodreads write it for "no rating".
ZEROS = dict.fromkeys(("bookrating", "myrating"), "liked") | dict.fromkeys(LABELS + _COUNTS, "seen")
LIST_NAMES = ("items", "movies", "itemids", "movieids", "productids", "itemidlist", "history", "sequence")

USUAL_NAMES = {
    "user": (
        *_with_id("user customer reviewer visitor member client account person profile"),
        *("uid", "users", "username"),
    ),
    "item": (
        *_with_id("item movie product book track song artist article video game anime business film content"),
        *("iid", "isbn", "parentasin", "asin", "sku", "stockcode", "const"),
        *LIST_NAMES,
    ),
    "rating": (
        *("rating", "ratings", "bookrating", "userrating", "myrating", "yourrating", "stars", "overall"),
        *("score", *LABELS, *_COUNTS, "like", "purchased", "vote", "feedback", "target"),
    ),
    "label": LABELS,
    "quantity": ("quantity", "qty"),
    "time": (
        *("timestamp", "time", "datetime", "date", "ts", "unixreviewtime", "eventtime", "ratedat"),
        *("daterated", "createdat", "invoicedate"),
    ),
    "id": ("id",),
    "title": ("title", "movietitle", "booktitle", "itemname", "productname", "name"),
    "year": ("year", "releaseyear", "yearofpublication"),
    "genres": ("genres", "genre", "class", "categories", "category"),
    "risk": ("risk", "riskscore"),
    "provider": ("provider",),
    "gender": ("gender", "sex"),
    "age": ("age",),
    "group": ("group",),
}
ALL_NAMES = frozenset(name for names in USUAL_NAMES.values() for name in names)


def without_type(name: str) -> str:
    """A RecBole column's name less its type: `user_id:token` is `user_id`."""
    return re.sub(r":(token|float)(_seq)?$", "", name, flags=re.IGNORECASE)


def simplify(name: str) -> str:
    """A name as it is compared: `User ID`, `user_id` and `userId` are one name."""
    return re.sub(r"[\W_]", "", without_type(name.strip()).casefold())
