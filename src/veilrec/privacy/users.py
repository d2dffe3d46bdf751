"""The private side of a query: a batch of users' own data."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import Dataset, binary_matrix, kept_lengths


@dataclass(frozen=True)
class Users:
    """One row a user. A query must compute each user's contribution from that user's row alone.

    `seeds` drive dropout and negative sampling. They are per user, so a user's draws do not depend on who
    else is in the batch. They are not secret, and no guarantee rests on them.

    `histories` holds likes, and `unliked` what was seen and not liked. `times` and `ratings` have an entry
    for each like, which is NaN if unknown. A larger time is later.
    """

    histories: csr_array
    seeds: np.ndarray
    attributes: Mapping[str, np.ndarray] = field(default_factory=dict)
    held_out: csr_array | None = None
    unliked: csr_array | None = None
    times: csr_array | None = None
    ratings: csr_array | None = None

    @classmethod
    def of(
        cls,
        histories: csr_array,
        attributes: Mapping[str, tuple[str, ...]] | None = None,
        held_out: csr_array | None = None,
    ) -> Self:
        columns = {name: np.array(values, object) for name, values in (attributes or {}).items()}
        return cls(histories, np.arange(histories.shape[0], dtype=np.uint64), columns, held_out)

    @classmethod
    def from_dataset(cls, data: Dataset, held_out: csr_array | None = None) -> Self:
        """A seed follows from the user's id, so nobody's presence changes another's draws."""
        matrix = data.matrix
        seeds = np.fromiter((zlib.crc32(name.encode(errors="replace")) for name in data.users), np.uint64)
        columns = {name: np.array(values, object) for name, values in data.user_attributes.items()}
        times, ratings = (None if own is None else _like(matrix, own) for own in (data.times, data.ratings))
        return cls(matrix, seeds, columns, held_out, data.unliked, times, ratings)

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(
            self.histories[rows],
            self.seeds[rows],
            {name: values[rows] for name, values in self.attributes.items()},
            *(
                None if own is None else own[rows]
                for own in (self.held_out, self.unliked, self.times, self.ratings)
            ),
        )

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.histories.indptr)

    @property
    def moments(self) -> np.ndarray:
        """The time of each like. An unknown one is before all others, whether or not anyone has times."""
        if self.times is None:
            return np.full(self.histories.nnz, -np.inf)
        return np.where(np.isfinite(self.times.data), self.times.data, -np.inf).astype(float, copy=False)

    @property
    def seen(self) -> csr_array:
        """What stays off each user's list."""
        return self.histories if self.unliked is None else self.histories + self.unliked

    def on_items(self, items: slice | np.ndarray) -> Self:
        """The same users on a part of the catalogue. Test items outside it still count, as misses."""
        held_out = self.held_out
        if held_out is not None:
            columns = np.arange(held_out.shape[1])
            kept = columns[: self.histories.shape[1]][items]
            held_out = held_out[:, np.concatenate([kept, np.setdiff1d(columns, kept)])]
        parts = {name: own[:, items] for name, own in self._given("histories", "unliked", "times", "ratings")}
        return replace(self, held_out=held_out, **parts)

    def keeping(self, keep: np.ndarray) -> Self:
        """The same users with only the likes that a mask over `histories.data` keeps."""
        whole = self.histories
        part = binary_matrix(whole.indices[keep], kept_lengths(whole, keep), whole.shape[1])
        parts: dict[str, Any] = {
            name: _like(part, own.data[keep]) for name, own in self._given("times", "ratings")
        }
        return replace(self, histories=part, **parts)

    def _given(self, *names: str) -> list[tuple[str, Any]]:
        return [(name, own) for name in names if (own := getattr(self, name)) is not None]

    @property
    def has_data(self) -> np.ndarray:
        """A user with no history and no test items is the guarantee's absent one."""
        own = np.diff(self.histories.indptr) > 0
        return own if self.held_out is None else own | (np.diff(self.held_out.indptr) > 0)

    def reseeded(self, salt: int) -> Self:
        """The same users with draws independent of the present ones."""
        return replace(self, seeds=_mix(_mix(self.seeds, salt), 0))

    def set_aside(self, share: float = 0.2) -> Self:
        """These users with a random `share` of their own histories moved to `held_out`.

        They have no times, since the order of the rest says nothing of likes that are drawn at random.
        """
        hidden = self.uniform_per_item() < share
        return replace(self.keeping(~hidden), held_out=self.keeping(hidden).histories, times=None)

    def uniform(self, count: int) -> np.ndarray:
        """`count` draws from [0, 1) for each user."""
        return _unit(_mix(self.seeds[:, None], np.arange(count, dtype=np.uint64)))

    def uniform_per_item(self) -> np.ndarray:
        """A draw from [0, 1) for each entry of `histories.data`."""
        owners = np.repeat(~self.seeds, np.diff(self.histories.indptr))
        return _unit(_mix(owners, self.histories.indices.astype(np.uint64)))


def _like(matrix: csr_array, values: np.ndarray) -> csr_array:
    return csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def _mix(seeds: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """SplitMix64 at the given positions. NumPy has no generator that runs a stream for each row."""
    state = seeds + (np.atleast_1d(np.asarray(counters, np.uint64)) + 1) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> 31)


def _unit(words: np.ndarray) -> np.ndarray:
    return (words >> 11) * 2.0**-53
