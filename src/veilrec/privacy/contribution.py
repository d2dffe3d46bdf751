"""What a batch of users adds to a private sum, and how that is laid out as one flat vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self, TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator
from scipy.sparse import csr_array

BLOCKS = 64
MAX_ENTRIES = 1 << 24
_LEAST_COLUMNS, _LEAST_ENTRIES = 8, 4096

Rows: TypeAlias = np.ndarray | csr_array


@dataclass(frozen=True)
class Term:
    """User `u` adds `outer(left[u], right[u])`, or `left[u]` itself when there is no `right`.

    Keeping the factors apart lets norms be clipped, and batches summed, without forming the products.
    """

    left: Rows
    right: np.ndarray | None = None


Contribution = Sequence[Term]
"""One term for each entry of `Shape.terms`, each with one row a user."""


class Shape(BaseModel):
    """The public form of a sum. A user's terms are clipped together, to an L2 norm of 1.

    `terms` holds each term's (rows, columns), with 1 column for a term that has no `right`.

    With a `cap`, row `i` of every term belongs to block `i % BLOCKS`, and each block is first clipped to
    that share of the norm. With items as rows, this bounds what one user can do to one item.

    With `square`, the only term is a vector `z`, clipped in the same way, and the user adds `outer(z, z)`
    without its diagonal.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    terms: Annotated[tuple[tuple[PositiveInt, PositiveInt], ...], Field(min_length=1, max_length=64)]
    cap: Annotated[float, Field(gt=0, le=1)] | None = None
    square: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.square and (len(self.terms) != 1 or self.terms[0][1] != 1 or self.terms[0][0] < 2):
            raise ValueError("a square is made of one vector of at least two entries")
        if self.size > MAX_ENTRIES:
            raise ValueError(f"a report of {self.size:,} entries is past the limit of {MAX_ENTRIES:,}")
        return self

    @classmethod
    def vector(cls, length: int, cap: float | None = None) -> Self:
        return cls(terms=((length, 1),), cap=cap)

    @classmethod
    def square_of(cls, length: int, cap: float | None = None) -> Self:
        return cls(terms=((length, 1),), cap=cap, square=True)

    @property
    def blocks(self) -> int:
        return 1 if self.cap is None else BLOCKS

    @property
    def is_outer(self) -> bool:
        """Whether it is one table, large enough that a proof about its two factors is the cheaper one."""
        (rows, columns), *others = self.terms
        return not others and _LEAST_COLUMNS <= columns <= rows and rows * columns >= _LEAST_ENTRIES

    @property
    def widths(self) -> list[int]:
        """Each term's number of entries in one block of the flat vector."""
        return [math.ceil(rows / self.blocks) * columns for rows, columns in self.terms]

    @property
    def folds(self) -> int:
        """The rows into which the norm proof folds the flat vector; its cost grows with their square."""
        if self.cap is not None:
            return BLOCKS
        return min(BLOCKS, math.ceil(sum(self.widths) ** (1 / 3)))

    @property
    def size(self) -> int:
        """The length of the flat vector, padding included."""
        if self.square:
            return math.comb(self.terms[0][0], 2)
        return math.ceil(self.blocks * sum(self.widths) / self.folds) * self.folds

    def flatten(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """One array a term (for a square, the whole matrix) as a flat vector, block after block."""
        if self.square:
            return parts[0][_upper(self.terms[0][0])]
        flat = np.zeros(self.size, parts[0].dtype)
        for part, (rows, columns), slot in zip(parts, self.terms, self._slots(flat), strict=True):
            table, (layers, rest) = part.reshape(rows, columns), divmod(rows, self.blocks)
            slot[:, :layers] = table[: rows - rest].reshape(layers, self.blocks, columns).transpose(1, 0, 2)
            slot[:rest, -1] = table[rows - rest :]
        return flat

    def unflatten(self, flat: np.ndarray) -> list[np.ndarray]:
        """The inverse of `flatten`. A term with one column comes back as a vector."""
        if self.square:
            length = self.terms[0][0]
            upper = np.zeros((length, length), flat.dtype)
            upper[_upper(length)] = flat
            return [upper + upper.T]
        parts = [
            slot.transpose(1, 0, 2).reshape(-1, columns)[:rows]
            for (rows, columns), slot in zip(self.terms, self._slots(flat), strict=True)
        ]
        return [part[:, 0] if part.shape[1] == 1 else part for part in parts]

    def _slots(self, flat: np.ndarray) -> list[np.ndarray]:
        """Views of `flat`, one a term, indexed by block, row within the block, and column."""
        grid = flat[: self.blocks * sum(self.widths)].reshape(self.blocks, -1)
        strips = np.split(grid, np.cumsum(self.widths)[:-1], axis=1)
        return [
            strip.reshape(self.blocks, -1, columns)
            for strip, (_, columns) in zip(strips, self.terms, strict=True)
        ]


def _upper(length: int) -> np.ndarray:
    return ~np.tri(length, dtype=bool)
