"""One way in which a history speaks for items: through dense or sparse factors, or a small network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from veilrec.jit import is_interpreting, kernel, lanes, summed
from veilrec.privacy.fields import Reals, Share, Text, array, record, require

Integers = Annotated[np.ndarray, array((np.int32, np.int64), ...)]
_MOST_PARTS, _MOST_LAYERS = 4, 8
# A vote copies a row of dense factors for each candidate. No hidden layer is wider than this.
_WIDEST = 4096
_MOST_COMMON, _COMMON_SHARE = 32, 0.04


@dataclass(frozen=True)
class Sparse:
    """A matrix in compressed rows."""

    values: Reals
    columns: Integers
    starts: Integers


Matrix = (
    Annotated[np.ndarray, array((np.int8, np.float32, np.float64), ...)]
    | Annotated[dict[str, Any], record(Sparse)]
)
Layer = Annotated[Sequence[Reals], Field(min_length=2, max_length=2)]


@dataclass(frozen=True, eq=False)
class Part:
    """`history @ encoder * gains @ factors.T`. With no `encoder`, the factors are their own.

    Each of `layers` is a bias and a matrix, and turns the encoded `v` into `tanh(v + bias) @ matrix`. What
    they make of an empty history is taken off.
    """

    factors: Matrix
    encoder: Matrix | None
    gains: Reals
    layers: Annotated[Sequence[Layer], Field(max_length=_MOST_LAYERS)] = ()

    @classmethod
    def of(cls, factors: Any, encoder: Any = None, gains: Any = 1.0, layers: Sequence[Layer] = ()) -> Self:
        """From dense or sparse matrices."""
        gains = np.full(factors.shape[1], gains, np.float32)
        return cls(_stored(factors), None if encoder is None else _stored(encoder), gains, list(layers))

    @cached_property
    def right(self) -> Any:
        return self._matrix(self.factors)

    @cached_property
    def left(self) -> Any:
        return self.right if self.encoder is None else self._matrix(self.encoder)

    @cached_property
    def by_column(self) -> Any:
        """The factors, less their common columns."""
        rest = self.right.tocsc()
        rest.data[np.isin(np.repeat(np.arange(rest.shape[1]), np.diff(rest.indptr)), self._common)] = 0
        rest.eliminate_zeros()
        return rest

    @cached_property
    def dense(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The encoder, gains and factors of the columns for which a dense product is the quicker."""
        if not self.is_sparse:
            return self.left, self.gains, self.right
        left, right = (own[:, self._common].toarray("C") for own in (self.left, self.right))
        return left, self.gains[self._common], right

    @cached_property
    def _common(self) -> np.ndarray:
        counts = np.bincount(self.right.indices, minlength=len(self.gains))
        most = np.argsort(-counts, kind="stable")[:_MOST_COMMON]
        return most[counts[most] > _COMMON_SHARE * self.right.shape[0]]

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.factors, dict)

    def check(self, items: int) -> None:
        width = self.left.shape[-1]
        for bias, matrix in self.layers:
            require(not self.is_sparse and matrix.ndim == 2 and bias.shape == matrix.shape[:1] == (width,))
            width = matrix.shape[1]
        require(type(self.left) is type(self.right) and self.left.ndim == 2 and self.left.shape[0] == items)
        require(self.right.shape == (items, width) and self.gains.shape == (width,))
        require(self.is_sparse or width <= _WIDEST)

    def vectors(self, histories: csr_array) -> np.ndarray:
        vectors = histories @ self.left
        if self.is_sparse:
            return vectors.toarray() * self.gains
        empty = np.zeros(vectors.shape[1], np.float32)
        for bias, matrix in self.layers:
            vectors, empty = np.tanh(vectors + bias) @ matrix, np.tanh(empty + bias) @ matrix
        return (vectors - empty) * self.gains

    def _matrix(self, stored: Any) -> Any:
        if not isinstance(stored, dict):
            return np.ascontiguousarray(stored, np.float32)
        values, columns, starts = stored["values"].astype(np.float32), stored["columns"], stored["starts"]
        require(starts.ndim == self.gains.ndim == 1 and len(starts) > 1)
        # scipy checks the differences, which can wrap.
        require((starts[:-1] <= starts[1:]).all())
        matrix = csr_array((values, columns, starts), (len(starts) - 1, len(self.gains)))
        matrix.check_format()
        return matrix


@dataclass(frozen=True, eq=False)
class Signal:
    """The sum of its parts, whose matrices have a row for each of `items`.

    They take the history on those items, divided by its sum plus a half, to the `power`.
    Other likes have an input of zero. They and other candidates are skipped: if each read a row, a long row
    would let a server time a history's length.
    """

    name: Text
    items: Integers
    power: Share
    parts: Annotated[Sequence[Annotated[dict[str, Any], record(Part)]], Field(max_length=_MOST_PARTS)]

    @classmethod
    def of(cls, name: str, items: np.ndarray, power: float, *parts: Part) -> Self:
        return cls(name, items.astype(np.int32), power, [_fields(part) for part in parts])

    def state(self) -> dict[str, Any]:
        return _fields(self)

    @cached_property
    def _parts(self) -> list[Part]:
        return [Part(**own) for own in self.parts]

    def check(self, catalogue: int) -> None:
        items = self.items
        require(
            items.ndim == 1 and 0 < len(items) == len(np.unique(items[(items >= 0) & (items < catalogue)]))
        )
        for part in self._parts:
            part.check(len(items))

    def add_scores(
        self,
        scores: np.ndarray,
        starts: np.ndarray,
        rows: np.ndarray,
        inputs: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        """`rows` and `inputs` have an entry for each like, and `starts` says where each user's begin."""
        folded, starts, vectors = inputs @ weights, starts.astype(np.int64), []
        for part in self._parts:
            if part.is_sparse and is_interpreting():
                # Uncompiled, the loop over an item's columns is slow enough for a server to time one like.
                tastes = part.vectors(self._histories(starts, rows, folded))
                scores[:, self.items] += (part.by_column @ tastes.T).T
            elif part.is_sparse:
                left, right = ((own.indptr, own.indices, own.data) for own in (part.left, part.by_column))
                _add_sparse(scores, self.items, starts, rows, folded, *left, part.gains, *right)
            if part.layers:
                each = [part.vectors(self._histories(starts, rows, own)) for own in inputs.T]
                vectors.append(np.tensordot(weights, each, 1))
            else:
                vectors.append(_encoded(starts, rows, folded, part.dense[0]) * part.dense[1])
        if vectors and self._factors.size:
            values = np.hstack(vectors) @ self._factors.T
            if self._is_in_order:
                scores[:, : len(self.items)] += values
            else:
                _add_dense(scores, self.items, values)

    @cached_property
    def _factors(self) -> np.ndarray:
        return np.hstack([part.dense[2] for part in self._parts])

    @cached_property
    def _is_in_order(self) -> bool:
        return np.array_equal(self.items, np.arange(len(self.items)))

    def tastes(
        self, starts: np.ndarray, rows: np.ndarray, inputs: np.ndarray
    ) -> Iterator[tuple[Part, np.ndarray]]:
        """Each part, with what multiplies its factors: users by its width by decays."""
        histories = [self._histories(starts, rows, own) for own in inputs.T]
        return ((part, np.stack([part.vectors(own) for own in histories], axis=2)) for part in self._parts)

    def features(
        self, starts: np.ndarray, rows: np.ndarray, inputs: np.ndarray, candidates: np.ndarray
    ) -> np.ndarray:
        """Users by candidates by decays. A candidate is a row, or -1."""
        found, places = np.zeros((*candidates.shape, inputs.shape[1]), np.float32), np.maximum(candidates, 0)
        for part, vectors in self.tastes(starts, rows, inputs):
            if part.is_sparse:
                _gather(found, candidates, vectors, part.right.indptr, part.right.indices, part.right.data)
            else:
                found += part.right[places] @ vectors
        return found * (candidates >= 0)[..., None]

    def credits(
        self, rows: np.ndarray, inputs: np.ndarray, weights: np.ndarray, candidates: np.ndarray
    ) -> np.ndarray:
        """What each like alone adds to each of its `candidates`, which are as in `features`."""
        found, alone = np.zeros(candidates.shape, np.float32), np.arange(len(rows) + 1)
        for part in self._parts:
            if part.layers:
                each = [part.vectors(self._histories(alone, rows, own)) for own in inputs.T]
                vectors = np.tensordot(weights, each, 1)
            else:
                vectors = self._histories(alone, rows, inputs @ weights) @ part.left * part.gains
            vectors = csr_array(vectors) if part.is_sparse else vectors
            found += np.column_stack([(vectors * part.right[own]).sum(1) for own in candidates.T])
        return found * (candidates >= 0)

    def _histories(self, starts: np.ndarray, rows: np.ndarray, values: np.ndarray) -> csr_array:
        histories = csr_array((values, rows, starts), (len(starts) - 1, len(self.items)), copy=True)
        histories.eliminate_zeros()
        return histories


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _stored(matrix: Any) -> Any:
    if isinstance(matrix, np.ndarray):
        return np.ascontiguousarray(matrix, np.int8 if matrix.dtype == np.int8 else np.float32)
    rows = csr_array(matrix, dtype=np.float32)
    return _fields(Sparse(rows.data, rows.indices.astype(np.int32), rows.indptr.astype(np.int32)))


@kernel
def _encoded(starts: np.ndarray, rows: np.ndarray, inputs: np.ndarray, encoder: np.ndarray) -> np.ndarray:
    vectors = np.zeros((len(starts) - 1, encoder.shape[1]), np.float32)
    for user in range(len(vectors)):
        for at in range(starts[user], starts[user + 1]):
            vector, row, weight = vectors[user], encoder[rows[at]], inputs[at]
            for column in lanes(len(row) if weight else 0):
                vector[column] += weight * row[column]
    return vectors


@kernel
def _add_dense(scores: np.ndarray, items: np.ndarray, values: np.ndarray) -> None:
    for user in range(len(scores)):
        row, own = scores[user], values[user]
        for place in lanes(len(items)):
            row[np.uint32(items[place])] += own[place]


@kernel
def _add_sparse(
    scores: np.ndarray,
    items: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    inputs: np.ndarray,
    row_starts: np.ndarray,
    columns: np.ndarray,
    encoder: np.ndarray,
    gains: np.ndarray,
    column_starts: np.ndarray,
    places: np.ndarray,
    factors: np.ndarray,
) -> None:
    vector = np.zeros(len(gains), np.float32)
    for user in range(len(scores)):
        row = scores[user]
        for at in range(starts[user], starts[user + 1]):
            if inputs[at]:
                for entry in range(row_starts[rows[at]], row_starts[rows[at] + 1]):
                    vector[columns[entry]] += inputs[at] * encoder[entry]
        for column in range(len(vector)):
            if vector[column]:
                weight, vector[column] = vector[column] * gains[column], 0
                for entry in range(np.uint32(column_starts[column]), np.uint32(column_starts[column + 1])):
                    row[np.uint32(items[np.uint32(places[entry])])] += weight * factors[entry]


@kernel
def _gather(
    found: np.ndarray,
    places: np.ndarray,
    vectors: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    factors: np.ndarray,
) -> None:
    for user in range(len(places)):
        for candidate, place in enumerate(places[user]):
            for decay in range(found.shape[2] if place >= 0 else 0):
                total = np.float32(0)
                for entry in lanes(np.uint32(starts[place]), np.uint32(starts[place + 1])):
                    total += summed(vectors[user, np.uint32(columns[entry]), decay] * factors[entry])
                found[user, candidate, decay] += total
