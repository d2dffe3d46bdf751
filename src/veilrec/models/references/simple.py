"""References that learn no weights."""

import re

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import Catalogue, Dataset
from veilrec.errors import DataError
from veilrec.models.popularity import Popularity
from veilrec.models.references.base import Fit, Reference, item_counts

# Far below any difference of cosines that matters, and above the rounding of float32.
_TIE_BREAK = 1e-5


def random(data: Dataset, seed: int) -> Fit:
    rng = np.random.default_rng(seed)
    return lambda _: Reference.of_all(len(data.catalogue), lambda rows: rng.random(rows.shape, np.float32))


def popularity(data: Dataset, seed: int) -> Fit:
    return lambda _: Popularity.of(item_counts(data))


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

    return lambda _: Reference.of_all(len(data.catalogue), score)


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
