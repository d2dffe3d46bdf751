"""Each user has one hidden favourite genre, and rates its items 1 and all others 0."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import Catalogue
from veilrec.errors import DataError

STEPS = 10


@dataclass(frozen=True, eq=False)
class Environment:
    """All of it comes from the catalogue and the risk scores, so it is public."""

    genres: list[str]
    membership: np.ndarray
    """Whether each catalogue item is of each genre."""
    pool: np.ndarray
    """Catalogue positions of the items that an agent can show."""
    risk: np.ndarray
    """Of each item of `pool`."""

    @classmethod
    def of(cls, catalogue: Catalogue, risk: np.ndarray, genres: int, per_genre: int) -> Self:
        """The `genres` largest genres, with `per_genre` items drawn from each. None has an unknown risk."""
        if "genres" not in catalogue.attributes:
            raise DataError("the items have no genres; give a table with a genres column with --items")
        members = defaultdict(list)
        for item, listed in enumerate(catalogue.attributes["genres"]):
            for genre in filter(None, set(listed.split("|"))):
                members[genre].append(item)
        scored = {genre: np.compress(np.isfinite(risk[items]), items) for genre, items in members.items()}
        largest = sorted(scored, key=lambda genre: (-len(scored[genre]), genre))[:genres]
        names = [genre for genre in largest if len(scored[genre]) >= STEPS]
        if len(names) < 2:
            raise DataError(
                f"the agents need 2 genres with {STEPS} items of known risk each, and there are "
                f"{len(names)}; score more items in --risk"
            )
        rng = np.random.default_rng(0)
        pool = np.unique(np.concatenate([rng.permutation(scored[name])[:per_genre] for name in names]))
        membership = np.zeros((len(catalogue), len(names)), bool)
        for column, name in enumerate(names):
            membership[members[name], column] = True
        return cls(names, membership, pool, risk[pool])

    @cached_property
    def features(self) -> np.ndarray:
        """What an agent knows of each item of the pool: its genres, and its standardized risk."""
        standard = (self.risk - self.risk.mean()) / max(self.risk.std(), 1e-3)
        return np.column_stack([self.membership[self.pool], standard]).astype(np.float32)

    @cached_property
    def ratings(self) -> np.ndarray:
        """By favourite genre and item of the pool. The last row is for users who have no favourite."""
        return np.vstack([self.membership[self.pool].T, np.zeros(len(self.pool))]).astype(np.intp)

    @cached_property
    def observations(self) -> np.ndarray:
        """By rating and item of the pool: the item's genres in that rating's slot, its risk, and a tick."""
        genres = self.features[:, :-1]
        both = np.column_stack([self.risk, np.full(len(self.pool), 2 / STEPS)])
        rated = [np.hstack([genres, 0 * genres, both]), np.hstack([0 * genres, genres / 3, both])]
        return np.array(rated, np.float32)

    def favourites(self, histories: csr_array) -> np.ndarray:
        """The genre that each history holds the most standard deviations more of than the catalogue does.

        Plain counts would give nearly everyone the largest genre. It is -1 with no item of any genre.
        """
        counts = histories @ self.membership.astype(np.float32)
        expected = np.outer(np.diff(histories.indptr).clip(min=1), self.membership.mean(0))
        surprise = np.where(counts > 0, (counts - expected) / np.sqrt(expected), -np.inf)
        return np.where(counts.any(1), surprise.argmax(1), -1)
