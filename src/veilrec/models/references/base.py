"""What the references share, and the simple ones: random, popularity and local-only."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import Catalogue, Dataset
from veilrec.errors import DataError
from veilrec.models.base import HeadModel, Model, Popularity

# Far below any difference of cosines that matters, and above the rounding of float32.
_TIE_BREAK = 1e-5

Fit = Callable[..., Model]
"""Gives the model at a method's settings, as keywords. Work that all values share is already done."""


@dataclass(frozen=True, eq=False)
class Reference(HeadModel):
    kind: ClassVar[str] = "reference"

    score: Callable[[csr_array], np.ndarray]
    """Takes histories with `head` as columns."""

    @classmethod
    def of_used(cls, data: Dataset, score: Callable[[csr_array], np.ndarray]) -> Self:
        """A model of the columns of `used_matrix(data)`."""
        return cls(item_counts(data), np.flatnonzero(data.used_items()), score)

    @classmethod
    def of_all(cls, items: int, score: Callable[[csr_array], np.ndarray]) -> Self:
        """A model that scores the whole catalogue, and knows nothing of popularity."""
        return cls(np.zeros(items), np.arange(items), score)

    def head_scores(self, histories: csr_array) -> np.ndarray:
        return self.score(histories[:, self.head])


def item_counts(data: Dataset) -> np.ndarray:
    return np.bincount(data.matrix.indices, minlength=len(data.catalogue))


def used_matrix(data: Dataset) -> csr_array:
    """The interactions without the items that nobody has, from which no method can learn."""
    return data.matrix[:, np.flatnonzero(data.used_items())]


def random(data: Dataset, seed: int) -> Fit:
    rng = np.random.default_rng(seed)
    return lambda: Reference.of_all(len(data.catalogue), lambda rows: rng.random(rows.shape, np.float32))


def popularity(data: Dataset, seed: int) -> Fit:
    return lambda: Popularity.of(item_counts(data))


def local_only(data: Dataset, seed: int) -> Fit:
    """Each item's mean cosine with the user's own items, over TF-IDF of the words in public attributes."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    try:
        features = TfidfVectorizer(analyzer=list, min_df=2).fit_transform(_words(data.catalogue))
    except ValueError as error:
        raise DataError("local-only needs attributes that items share; give a table with --items") from error
    rng = np.random.default_rng(seed)

    def score(rows: csr_array) -> np.ndarray:
        cosines = (features @ (rows @ features).T.toarray()).T / rows.sum(1).clip(min=1)[:, None]
        return cosines + _TIE_BREAK * rng.random(rows.shape)

    return lambda: Reference.of_all(len(data.catalogue), score)


def _words(catalogue: Catalogue) -> list[list[str]]:
    columns = {name: values for name, values in catalogue.attributes.items() if name != "risk"}
    return [
        [
            f"{name}:{word}"
            for name, values in columns.items()
            for word in re.findall(r"\w[\w'-]*", values[item].lower())
        ]
        for item in range(len(catalogue))
    ]
