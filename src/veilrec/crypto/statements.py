"""What a client can prove about the flat int64 payload that it shares. Every bound is exact."""

from dataclasses import dataclass

from veilrec.errors import SettingsError

# Within these limits, float64 products are exact and no true squared norm wraps: docs/reference/proofs.md.
LARGEST_LIMIT = 2**26
LARGEST_SIZE = 2**26
MOST_ROWS = 512
LARGEST_ROOT_LIMIT = 2**13
LONGEST_ROOT = 2**13


def _require(name: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise SettingsError(f"a verified report's {name} must be from {least:,} to {most:,}, not {value:,}")


@dataclass(frozen=True)
class Unchecked:
    """Nothing is proved, and the shares hide the payload perfectly."""

    size: int


@dataclass(frozen=True)
class Bounded:
    """The payload is a row-major matrix of L2 norm at most `limit`, each row's at most `row_limit`."""

    rows: int
    columns: int
    limit: int
    row_limit: int | None = None

    def __post_init__(self) -> None:
        _require("row count", self.rows, 1, LARGEST_SIZE if self.row_limit is None else MOST_ROWS)
        _require("size", self.size, 1, LARGEST_SIZE)
        _require("limit", self.limit, 0, LARGEST_LIMIT)
        _require("row limit", self.row_limit, 0, LARGEST_LIMIT)

    @property
    def size(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Square:
    """The payload is the strict upper triangle, row by row, of z z^T for an integer vector z, the root.

    The root's L2 norm is at most `limit`, and that of each z[b::blocks] is at most `block_limit`.
    """

    length: int
    blocks: int
    limit: int
    block_limit: int | None = None

    def __post_init__(self) -> None:
        _require("root length", self.length, 1, LONGEST_ROOT)
        _require("block count", self.blocks, 1, LONGEST_ROOT)
        _require("root limit", self.limit, 0, LARGEST_ROOT_LIMIT)
        _require("block limit", self.block_limit, 0, LARGEST_ROOT_LIMIT)

    @property
    def size(self) -> int:
        return self.length * (self.length - 1) // 2


@dataclass(frozen=True)
class Outer:
    """The payload is a b^T, with its rows in the order of their blocks, and zeros up to `size`.

    a is bounded like a square's root, and padded with zeros to fill its blocks. b has `columns` entries, and
    an L2 norm of at most `column_limit`.
    """

    length: int
    blocks: int
    limit: int
    block_limit: int | None
    columns: int
    column_limit: int
    size: int

    def __post_init__(self) -> None:
        _require("size", self.size, -(-self.length // self.blocks) * self.blocks * self.columns, LARGEST_SIZE)


@dataclass(frozen=True)
class Factors:
    """The payload is a `Bounded` matrix, then `tail` entries of L2 norm at most `tail_limit`."""

    rows: int
    columns: int
    limit: int
    row_limit: int | None = None
    tail: int = 0
    tail_limit: int = 0

    def __post_init__(self) -> None:
        Bounded(self.rows, self.columns, self.limit, self.row_limit)
        _require("short factor's length", self.tail, 0, LONGEST_ROOT)
        _require("factor limit", max(self.limit, self.tail_limit), 0, LARGEST_ROOT_LIMIT)

    @property
    def size(self) -> int:
        return self.rows * self.columns + self.tail


Statement = Unchecked | Bounded | Square | Factors
