"""The per-user bound: real terms in, integers out whose norm is provably within the limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from veilrec.crypto.statements import LARGEST_ROOT_LIMIT
from veilrec.jit import kernel, lanes, summed
from veilrec.privacy.contribution import Contribution, Rows, Shape

# Entries are truncated towards zero, so only floating-point error could cross a bound.
_SAFETY = 1 - 1e-9
_DENSE_GRAM_ABOVE = 0.15
_MOST_DENSE = 1 << 24
# Rounding moves a norm by about 0.3, so the longest of these that fits is usually one of the last.
_SHORTFALLS = np.array([1, 0.5, 0.25, 0])


@dataclass(frozen=True)
class Bounds:
    """A shape's bounds in integer units, where `limit` is the sensitivity of the flat vector.

    With `factored`, each factor of the only term has its own bound, and `norm` is the product of the two.
    """

    shape: Shape
    limit: int
    factored: bool = False

    @property
    def right_norm(self) -> int:
        if not self.factored:
            return 1
        return math.ceil(
            max(_right_length(self.limit, *self.shape.terms[0]), self.limit / LARGEST_ROOT_LIMIT)
        )

    @property
    def norm(self) -> int:
        """The bound on the terms. The triangle of `outer(z, z)` has a norm of at most |z|^2 / sqrt(2)."""
        if self.shape.square:
            return math.isqrt(math.isqrt(2 * self.limit**2))
        return self.limit - self.limit % self.right_norm

    @property
    def block_norm(self) -> int | None:
        cap, right = self.shape.cap, self.right_norm
        return None if cap is None else max(1, int(cap * (self.norm // right))) * right

    @property
    def largest_block(self) -> int:
        return self.norm if self.block_norm is None else self.block_norm

    @property
    def largest_entry(self) -> int:
        return min(self.largest_block**2, self.norm**2 // 2) if self.shape.square else self.largest_block

    @property
    def unit(self) -> int:
        """The integer that stands for 1.0 in the flat vector."""
        return self.norm**2 if self.shape.square else self.norm

    def admits(self, vector: np.ndarray) -> bool:
        """Whether a flat vector, seen in the clear, is within the bounds. A product needs its factors."""
        if self.shape.square or self.factored:
            return False
        return bool(self.hold(np.square(vector, dtype=float).reshape(1, self.shape.blocks, -1).sum(2))[0])

    def hold(self, energy: np.ndarray) -> np.ndarray:
        """For each row of squared block norms, whether it is within the bounds."""
        return (energy.sum(1) <= self.norm**2) & (energy.max(1) <= self.largest_block**2)


@dataclass(frozen=True)
class Clipped:
    """A batch's factors as whole numbers. They are held as floats, in which their sums are exact."""

    bounds: Bounds
    lefts: Sequence[Rows]
    rights: Sequence[np.ndarray]

    def __len__(self) -> int:
        return len(self.rights[0])

    def __getitem__(self, users: np.ndarray) -> "Clipped":
        return Clipped(
            self.bounds, [left[users] for left in self.lefts], [right[users] for right in self.rights]
        )

    def total(self) -> np.ndarray:
        """The flat vector of the whole batch."""
        shape = self.bounds.shape
        if shape.square:
            parts = [_gram(self.lefts[0])]
        else:
            parts = [_product(left, right) for left, right in zip(self.lefts, self.rights, strict=True)]
        return shape.flatten(parts).astype(np.int64)

    def dense(self) -> "Clipped":
        """Quicker to read user by user. A term that would take too much memory stays as it is."""
        lefts = [left if math.prod(left.shape) > _MOST_DENSE else _dense(left) for left in self.lefts]
        return Clipped(self.bounds, lefts, self.rights)

    def vector(self, user: int, out: np.ndarray) -> np.ndarray:
        """One user's flat vector, written over `out`, whose padding is left alone."""
        shape = self.bounds.shape
        if shape.square:
            _write_triangle(self.root(user), out)
            return out
        start = 0
        for left, right, width in zip(self.lefts, self.rights, shape.widths, strict=True):
            _write_outer(_row(left, user), right[user], shape.blocks, sum(shape.widths), start, out)
            start += width
        return out

    def root(self, user: int) -> np.ndarray:
        """The vector whose square the user adds, or the two factors of their only term, joined."""
        left = _row(self.lefts[0], user)
        factors = [left] if self.bounds.shape.square else [left, self.rights[0][user]]
        return np.concatenate(factors).astype(np.int64)

    def within_bounds(self) -> np.ndarray:
        bounds, rights = self.bounds, [np.square(right).sum(1) for right in self.rights]
        if not bounds.factored:
            return bounds.hold(_energy(bounds.shape, self.lefts, rights))
        most = np.full(len(self), bounds.right_norm**2)
        return bounds.hold(_energy(bounds.shape, self.lefts, [most])) & (rights[0] <= most)


def clip(contribution: Contribution, bounds: Bounds, weights: np.ndarray | None = None) -> Clipped:
    """Clip each user's blocks and then their whole norm. A user with a NaN or an infinity adds nothing.

    `weights`, held to 0..1, then scale down what each user adds.
    """
    shape = bounds.shape
    lefts = [_rows(term.left) for term in contribution]
    users = lefts[0].shape[0]
    rights = [np.ones((users, 1)) if t.right is None else np.asarray(t.right, float) for t in contribution]
    found = [(left.shape, right.shape) for left, right in zip(lefts, rights, strict=True)]
    if found != [((users, rows), (users, columns)) for rows, columns in shape.terms]:
        raise ValueError(f"terms of shapes {found} do not fit {shape.terms}")

    with np.errstate(all="ignore"):
        right_norms = [np.linalg.norm(right, axis=1) for right in rights]
        energy = _energy(shape, lefts, [norms**2 for norms in right_norms])
        cap = bounds.largest_block / bounds.norm
        scale = np.minimum(1, cap / np.sqrt(energy))
        scale /= np.sqrt(np.maximum(1, (energy * scale**2).sum(1, keepdims=True)))
        scale *= _SAFETY * bounds.norm
        if weights is not None:
            scale *= np.clip(weights, 0, 1)[:, None] ** (0.5 if shape.square else 1)
        scale[~np.isfinite(energy).all(1)] = 0

        whole_lefts, whole_rights = [], []
        for left, right, norms, (rows, columns) in zip(lefts, rights, right_norms, shape.terms, strict=True):
            if bounds.factored:
                whole_right = _rounded_within(_finite(right / norms[:, None]), bounds.right_norm)
                gain = norms / bounds.right_norm
            else:
                length = 1 if columns == 1 else _right_length(bounds.norm, rows, columns)
                whole_right = np.rint(_finite(right / norms[:, None]) * length)
                gain = _finite(norms / np.linalg.norm(whole_right, axis=1))
            whole_lefts.append(_truncated(left, _finite(scale * gain[:, None])))
            whole_rights.append(whole_right)
    clipped = Clipped(bounds, whole_lefts, whole_rights)
    # The proof of a false statement would reveal by how much it is false, so no slip above may get through.
    if (valid := clipped.within_bounds()).all():
        return clipped
    scale = valid[:, None].astype(float)
    return Clipped(bounds, [_truncated(left, scale) for left in whole_lefts], whole_rights)


def _right_length(norm: int, rows: int, columns: int) -> float:
    """The two factors share the bits so that their rounding errors are alike."""
    return math.sqrt(norm * math.sqrt(columns / rows))


def _rounded_within(directions: np.ndarray, limit: int) -> np.ndarray:
    """Each unit row in whole numbers, about as long as `limit` allows. Truncating would lose more length."""
    whole = np.zeros_like(directions)
    for rounded in [
        np.trunc(directions * limit),
        *(np.rint(directions * (limit - less)) for less in _SHORTFALLS),
    ]:
        whole = np.where(np.square(rounded).sum(1, keepdims=True) <= limit**2, rounded, whole)
    return whole


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)


def _dense(rows: Rows) -> np.ndarray:
    return rows if isinstance(rows, np.ndarray) else rows.toarray()


def _row(rows: Rows, user: int) -> np.ndarray:
    if isinstance(rows, np.ndarray):
        return rows[user]
    row, own = np.zeros(rows.shape[1]), slice(*rows.indptr[user : user + 2])
    row[rows.indices[own]] = rows.data[own]
    return row


def _product(left: Rows, right: np.ndarray) -> np.ndarray:
    if isinstance(left, np.ndarray):
        return left.T @ right
    return _sparse_product(left.data, left.indptr, left.indices, left.shape[1], np.ascontiguousarray(right))


def _gram(rows: Rows) -> np.ndarray:
    """Correct above the diagonal."""
    rows = rows.astype(float, copy=False)
    if isinstance(rows, np.ndarray) or rows.nnz > _DENSE_GRAM_ABOVE * rows.shape[0] * rows.shape[1]:
        rows = _dense(rows)
        return rows.T @ rows
    return _sparse_gram(rows.data, rows.indptr, rows.indices, rows.shape[1])


def _rows(left: Rows) -> Rows:
    if isinstance(left, np.ndarray):
        return np.ascontiguousarray(left, np.result_type(left, np.float32))
    rows = csr_array(left, dtype=np.result_type(left.dtype, np.float32))
    if not rows.has_canonical_format:
        rows = csr_array(left, dtype=float, copy=True)
        rows.sum_duplicates()
    return rows


def _entries(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Values, where each user's start, and their columns unless the rows are dense."""
    if isinstance(rows, np.ndarray):
        return rows.reshape(-1), np.arange(len(rows) + 1) * rows.shape[1], None
    return rows.data, rows.indptr.astype(np.int64), rows.indices.astype(np.int32, copy=False)


def _energy(shape: Shape, lefts: Sequence[Rows], right_energies: Sequence[np.ndarray]) -> np.ndarray:
    """Each user's squared norm in each block."""
    energy = np.zeros((len(right_energies[0]), shape.blocks))
    for left, right_energy in zip(lefts, right_energies, strict=True):
        energy += _block_energy(*_entries(left), shape.blocks) * right_energy[:, None]
    return energy


def _truncated(rows: Rows, scale: np.ndarray) -> Rows:
    if isinstance(rows, np.ndarray):
        return _scale_and_truncate(*_entries(rows), scale, np.empty(rows.size)).reshape(rows.shape)
    # float32 holds every whole number within a bound, in half the memory.
    values = _scale_and_truncate(*_entries(rows), scale, np.empty_like(rows.data))
    return csr_array((values, rows.indices, rows.indptr), rows.shape)


# The inner loops take rows as `_entries` gives them. The number of blocks is a power of two.
@kernel(fastmath={"reassoc"})
def _block_energy(
    values: np.ndarray, starts: np.ndarray, columns: np.ndarray | None, blocks: int
) -> np.ndarray:
    energy = np.zeros((len(starts) - 1, blocks))
    for user in range(len(energy)):
        own = values[starts[user] : starts[user + 1]]
        if blocks == 1:
            total = 0.0
            for k in lanes(len(own)):
                total += summed(np.float64(own[k]) ** 2)
            energy[user, 0] = total
        else:
            for k in range(len(own)):
                column = k if columns is None else columns[starts[user] + k]
                energy[user, column & (blocks - 1)] += np.float64(own[k]) ** 2
    return energy


@kernel
def _scale_and_truncate(
    values: np.ndarray, starts: np.ndarray, columns: np.ndarray | None, scale: np.ndarray, whole: np.ndarray
) -> np.ndarray:
    blocks = scale.shape[1]
    for user in range(len(scale)):
        own, out = values[starts[user] : starts[user + 1]], whole[starts[user] : starts[user + 1]]
        if not scale[user].any():
            out[:] = 0
        elif blocks == 1:
            factor = scale[user, 0]
            for k in lanes(len(own)):
                out[k] = np.trunc(own[k] * factor)
        else:
            for k in lanes(len(own)):
                column = k if columns is None else columns[starts[user] + k]
                out[k] = np.trunc(own[k] * scale[user, column & (blocks - 1)])
    return whole


@kernel
def _write_outer(
    left: np.ndarray, right: np.ndarray, blocks: int, stride: int, start: int, out: np.ndarray
) -> None:
    columns = right.astype(np.int32)
    if len(columns) == 1:
        for block in range(blocks):
            own, target = left[block::blocks], out[block * stride + start :]
            for row in lanes(len(own)):
                target[row] = np.int64(np.int32(own[row])) * columns[0]
        return
    for row in range(len(left)):
        at = (row & (blocks - 1)) * stride + start + row // blocks * len(columns)
        target, factor = out[at : at + len(columns)], np.int64(np.int32(left[row]))
        for column in lanes(len(columns)):
            target[column] = factor * columns[column]


@kernel
def _write_triangle(root: np.ndarray, out: np.ndarray) -> None:
    at = 0
    for row in range(len(root) - 1):
        later, factor = root[row + 1 :], root[row]
        target = out[at : at + len(later)]
        for column in lanes(len(later)):
            target[column] = factor * later[column]
        at += len(later)


@kernel(fastmath={"contract"})
def _sparse_product(
    values: np.ndarray, starts: np.ndarray, columns: np.ndarray, width: int, right: np.ndarray
) -> np.ndarray:
    product = np.zeros((width, right.shape[1]))
    for user in range(len(right)):
        own = right[user]
        if len(own) == 1:
            for k in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
                product[np.uint32(columns[k]), 0] += values[k] * own[0]
            continue
        for k in range(starts[user], starts[user + 1]):
            target, value = product[columns[k]], values[k]
            for column in range(len(own)):
                target[column] += value * own[column]
    return product


@kernel
def _sparse_gram(values: np.ndarray, starts: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
    """The strict upper triangle. Each user's columns ascend."""
    gram = np.zeros((width, width))
    for user in range(len(starts) - 1):
        for first in range(starts[user], starts[user + 1]):
            target, value = gram[columns[first]], values[first]
            for second in range(first + 1, starts[user + 1]):
                target[np.uint32(columns[np.uint64(second)])] += value * values[np.uint64(second)]
    return gram
