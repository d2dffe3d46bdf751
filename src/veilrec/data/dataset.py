"""Who interacted with what, in memory."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from veilrec.errors import StorageError
from veilrec.screen import visible
from veilrec.storage import read_json, write_json

Attributes = dict[str, tuple[str, ...]]
UNMATCHED_SHOWN = 10


def canonical_order(ids: Iterable[str]) -> tuple[str, ...]:
    """Distinct ids, shortest first and then by code point, which puts whole numbers in numeric order.

    The order is published, so it must tell nothing of row order or counts.
    """
    return tuple(sorted(sorted(set(ids)), key=len))


def binary_matrix(indices: np.ndarray, lengths: np.ndarray, columns: int) -> csr_array:
    """A matrix of ones from each row's length and all rows' sorted column indices, end to end."""
    indptr = np.concatenate(([0], np.cumsum(lengths))).astype(np.int32)
    ones = np.ones(len(indices), np.float32)
    return csr_array((ones, indices.astype(np.int32, copy=False), indptr), shape=(len(lengths), columns))


def kept_lengths(matrix: csr_array, keep: np.ndarray) -> np.ndarray:
    """How many entries of each row a mask over `matrix.data` keeps."""
    running = np.zeros(matrix.nnz + 1, np.int32)
    np.cumsum(keep, out=running[1:], dtype=np.int32)
    return np.diff(running[matrix.indptr])


def _subset(attributes: Attributes, keep: np.ndarray) -> Attributes:
    return {name: tuple(compress(values, keep)) for name, values in attributes.items()}


@dataclass(frozen=True)
class Catalogue:
    """The public list of items. Each attribute has one string per item, empty where unknown."""

    ids: tuple[str, ...] = field(repr=False)
    attributes: Attributes = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {item: position for position, item in enumerate(self.ids)}

    def keep(self, mask: np.ndarray | None) -> "Catalogue":
        """Only the items that a mask keeps, or all of them."""
        if mask is None:
            return self
        return Catalogue(tuple(compress(self.ids, mask)), _subset(self.attributes, mask))

    def write(self, path: Path) -> None:
        write_json(path, {"ids": self.ids, "attributes": self.attributes})

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_json(path)
        try:
            ids, attributes = stored["ids"], stored["attributes"]
            for column in (ids, *attributes.values()):
                if not isinstance(column, list) or len(column) != len(ids) or set(map(type, column)) - {str}:
                    raise ValueError("a column is not one string per item")
            if len(set(ids)) != len(ids):
                raise ValueError("an item is listed twice")
        except (ValueError, KeyError, AttributeError) as error:
            raise StorageError(f"{path} is damaged: {error}") from error
        return cls(tuple(ids), {name: tuple(values) for name, values in attributes.items()})


@dataclass(frozen=True)
class Description:
    """What was read. These are exact counts of private data: for its holder, not for publication."""

    source: str = "data"
    rows: int = 0
    users: int = 0
    items: int = 0
    catalogue: int = 0
    interactions: int = 0
    columns: dict[str, str] = field(default_factory=dict)
    duplicates: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    example: tuple[str, str] | None = None
    unmatched: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The counts, without the ids that the line on the screen shows."""
        counts = {name: own for name, own in asdict(self).items() if name not in ("example", "unmatched")}
        return counts | {"notes": list(self.notes)}

    @property
    def misses(self) -> str:
        """The first few ids or titles that a catalogue lacks."""
        shown, more = self.unmatched[:UNMATCHED_SHOWN], len(self.unmatched) - UNMATCHED_SHOWN
        return ", ".join(repr(own[:100]) for own in shown) + (f" and {more:,} more" if more > 0 else "")

    def __str__(self) -> str:
        size = f"{_count(self.rows, 'row')}, {_count(self.users, 'user')}, {_count(self.items, 'item')}"
        if self.catalogue != self.items:
            size += f" ({self.catalogue:,} in the catalogue)"
        parts = [f"{self.source}: {size}"]
        if self.columns:
            parts.append(", ".join(f"{role} from {name}" for role, name in self.columns.items()))
        if self.example:
            parts.append("for example, user {!r} has item {!r}".format(*(own[:40] for own in self.example)))
        if self.duplicates:
            parts.append(f"{_count(self.duplicates, 'duplicate')} merged")
        parts += [f"{_count(count, 'row')} dropped: {why}" for why, count in self.dropped.items()]
        if self.unmatched:
            parts.append(f"not matched: {self.misses}")
        return visible("; ".join([*parts, *self.notes]))

    def dropping(self, why: str, count: int) -> "Description":
        if not count:
            return self
        return replace(self, dropped=self.dropped | {why: self.dropped.get(why, 0) + int(count)})

    def noting(self, *notes: str) -> "Description":
        return replace(self, notes=(*self.notes, *notes))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A users x items matrix of ones, with its labels.

    `ratings` and `times` (larger is later) follow `matrix.data`, with NaN where unknown. `listed` marks
    the items that an item table names, which stay in the catalogue even if nobody has used them.
    `unliked` has the matrix's shape, and marks what users have seen without liking it.
    """

    users: tuple[str, ...]
    catalogue: Catalogue
    matrix: csr_array
    ratings: np.ndarray | None = None
    times: np.ndarray | None = None
    user_attributes: Attributes = field(default_factory=dict)
    synthetic: bool = False
    description: Description = field(default_factory=Description)
    listed: np.ndarray | None = None
    unliked: csr_array | None = None

    def __post_init__(self) -> None:
        counted = replace(
            self.description,
            users=len(self.users),
            items=int(self.used_items().sum()),
            catalogue=len(self.catalogue),
            interactions=int(self.matrix.nnz),
        )
        object.__setattr__(self, "description", counted)

    def __repr__(self) -> str:
        return f"<Dataset {self.description}>"

    def used_items(self) -> np.ndarray:
        """A mask of the items that at least one user has."""
        used = np.zeros(len(self.catalogue), bool)
        used[self.matrix.indices] = True
        return used

    def fingerprint(self) -> str:
        """SHA-256 of the content, whatever the file's name, format and row order."""
        labels = [self.users, self.user_attributes, self.catalogue.ids, self.catalogue.attributes]
        present = [self.ratings is not None, self.times is not None]
        digest = hashlib.sha256(json.dumps([labels, present], sort_keys=True).encode())
        for values, dtype in (
            (self.matrix.indptr, "<i4"),
            (self.matrix.indices, "<i4"),
            (self.ratings, "<f4"),
            (self.times, "<f8"),
        ):
            if values is not None:
                digest.update(np.ascontiguousarray(values, dtype).data)
        if self.unliked is not None and self.unliked.nnz:
            digest.update(np.concatenate((self.unliked.indptr, self.unliked.indices), dtype="<i4").data)
        return digest.hexdigest()

    def keep_interactions(self, keep: np.ndarray) -> "Dataset":
        """The same users and items with only the entries that a mask over `matrix.data` keeps."""
        lengths = kept_lengths(self.matrix, keep)
        return replace(
            self,
            matrix=binary_matrix(self.matrix.indices[keep], lengths, len(self.catalogue)),
            ratings=None if self.ratings is None else self.ratings[keep],
            times=None if self.times is None else self.times[keep],
        )

    def unlike(self, unliked: np.ndarray, why: str) -> "Dataset":
        """Turn the entries that a mask over `matrix.data` marks into ones that are seen but not liked."""
        if not unliked.any():
            return self
        moved = self.keep_interactions(unliked).matrix
        return replace(
            self.keep_interactions(~unliked),
            unliked=moved if self.unliked is None else self.unliked + moved,
            description=self.description.dropping(why, moved.nnz),
        )

    def keep_users(self, keep: np.ndarray) -> "Dataset":
        """Only the users that a mask keeps."""
        if keep.all():
            return self
        lengths = np.diff(self.matrix.indptr)
        kept = self.keep_interactions(np.repeat(keep, lengths))
        return replace(
            kept,
            users=tuple(compress(self.users, keep)),
            matrix=binary_matrix(kept.matrix.indices, lengths[keep], len(self.catalogue)),
            user_attributes=_subset(self.user_attributes, keep),
            unliked=None if self.unliked is None else self.unliked[np.flatnonzero(keep)],
        )

    def likers(self) -> "Dataset":
        """Only the users who like something."""
        return self.keep_users(np.diff(self.matrix.indptr) > 0)

    def keep_items(self, keep: np.ndarray) -> "Dataset":
        """Only the items that a mask keeps."""
        if keep.all():
            return self
        kept = self.keep_interactions(keep[self.matrix.indices])
        position = np.cumsum(keep, dtype=np.int32) - 1
        catalogue = self.catalogue.keep(keep)
        return replace(
            kept,
            catalogue=catalogue,
            matrix=binary_matrix(position[kept.matrix.indices], np.diff(kept.matrix.indptr), len(catalogue)),
            listed=None if self.listed is None else self.listed[keep],
            unliked=None if self.unliked is None else self.unliked[:, np.flatnonzero(keep)],
        )

    def known_items(self) -> np.ndarray:
        """A mask of the items that are used or that an item table names."""
        return self.used_items() if self.listed is None else self.used_items() | self.listed
