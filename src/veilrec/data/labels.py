"""What an item attribute says of each item: labels, title words, a number or a year."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import chain, count, filterfalse

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import binary_matrix

_YEAR = re.compile(r"\b(?:1[89]|20)\d\d\b")


def labels_of(text: str) -> list[str]:
    """An item can be in several groups, as with Action|Comedy."""
    return list(dict.fromkeys(filter(None, map(str.strip, text.split("|")))))


def label_matrix(name: str, column: Iterable[str], places: dict[str, int] | None = None) -> csr_array:
    """Items by labels, in any letter case. A title's labels are its words. `places` gets their columns."""
    split = re.compile(r"\w+").findall if name == "title" else labels_of
    places = {} if places is None else places
    texts: dict[str, int] = {}
    repeats, rows = _numbered(list(column), texts), list(map(split, map(str.casefold, texts)))
    indices = _numbered(list(chain.from_iterable(rows)), places)
    matrix = binary_matrix(indices, np.fromiter(map(len, rows), int), len(places))
    matrix.sum_duplicates()
    return matrix.sign()[repeats]


def _numbered(texts: list[str], places: dict[str, int]) -> np.ndarray:
    """Each text's place. New ones go last."""
    places.update(zip(filterfalse(places.__contains__, dict.fromkeys(texts)), count(len(places))))
    return np.fromiter(map(places.__getitem__, texts), np.int32, len(texts))


def magnitudes(column: Sequence[str]) -> np.ndarray:
    """Each value as a number, or else the last year in it, as in `Heat (1995)`. NaN where it has neither."""
    return np.array([_magnitude(text) for text in column])


def _magnitude(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        years = _YEAR.findall(text)
        return float(years[-1]) if years else math.nan
