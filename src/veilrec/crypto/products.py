"""Compact shares of a payload that is a product of small factors: docs/reference/proofs.md.

The factors go through `Sharing`, which proves their norms over the integers. The product is shared modulo a
32-bit prime, at half the bytes, and checked against them twice. This has had no independent review.

The product is laid out in lines: line i is left[i] times `right`, or for a square times right[i + 1:].
The leader's share is its share of the factors, and then little-endian uint32 residues:

    lines | for each check: blinds a, b | a b | b left | a right (not for a square) | diagonal (a square)
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from veilrec.crypto.proofs import Share
from veilrec.crypto.randomness import Randomness, Stream
from veilrec.crypto.shares import Sharing
from veilrec.crypto.statements import Factors, Outer, Square
from veilrec.errors import ReportError
from veilrec.jit import kernel, lanes

PRIME = 2**32 - 5
LARGEST_SUM = PRIME // 2

_CHECKS = 2
_WEIGHT_MASK = 2**22 - 1
_RUN = 1024  # this many products of 32 and 22 bits fit a uint64
_OPENED_BYTES = 3 * 4 * _CHECKS


class ProductShare(NamedTuple):
    """What one aggregator holds of one report. Payloads add up to the client's lines, modulo the prime."""

    factors: Share
    payload: np.ndarray
    claims: np.ndarray
    statement: Square | Outer


class ProductSharing:
    """As `Sharing`. A sum decodes exactly if no entry of it, noise included, is past `LARGEST_SUM`."""

    def __init__(self, statement: Square | Outer, helpers: int) -> None:
        self._statement, self._is_square = statement, isinstance(statement, Square)
        blocks = statement.blocks
        depth, rows = -(-statement.length // blocks), np.arange(statement.length)
        by_block = rows % blocks * depth + rows // blocks
        if isinstance(statement, Square):
            factors = Factors(blocks, depth, statement.limit, statement.block_limit)
            self._places = self._left = self._right = by_block
            self._line_words = statement.size
        else:
            width = statement.columns
            factors = Factors(
                blocks, depth, statement.limit, statement.block_limit, width, statement.column_limit
            )
            self._right, self._left = np.split(np.arange(factors.size), [blocks * depth])
            self._places = np.concatenate([by_block, self._left])
            self._line_words = blocks * depth * width
        self._factors, self._factor_words = Sharing(factors, helpers), factors.size
        self._weights = len(self._left) + (0 if self._is_square else len(self._right))
        claims = _CHECKS * (3 + self._weights) + self._is_square * len(self._left)
        self._words = self._line_words + claims
        self.leader_bytes = self._factors.leader_bytes + 4 * self._words
        self.leak = self._factors.leak

    def split(
        self, payload: np.ndarray | None, randomness: Randomness, root: np.ndarray | None = None
    ) -> tuple[bytes, list[bytes]]:
        """`root` is that of a square, or both factors joined. The default payload is their product."""
        factors = np.zeros(self._factor_words, np.int64)
        factors[self._places] = 0 if root is None else root
        share, seeds = self._factors.split(factors, randomness)
        left, right = factors[self._left], factors[self._right]
        words = np.empty(self._words, np.uint32)
        lines, claims = words[: self._line_words], words[self._line_words :]
        if payload is None:
            _multiply(left, right, self._is_square, lines)
        else:
            table = payload[: len(lines)].reshape(-1, 1 if self._is_square else len(left))
            lines[:] = table.T.ravel() % PRIME
        _claim(left, right, self._is_square, _residues(randomness.key(), 2 * _CHECKS), claims)
        for seed in seeds:
            _subtract(words, _residues(seed, self._words))
        return b"".join([share, words.data]), seeds

    def from_leader(self, share: bytes) -> ProductShare:
        if len(share) != self.leader_bytes:
            raise ReportError(f"a leader's share has {len(share):,} bytes, not {self.leader_bytes:,}")
        cut = self._factors.leader_bytes
        return self._share(self._factors.from_leader(share[:cut]), np.frombuffer(share, "<u4", offset=cut))

    def from_seed(self, seed: bytes) -> ProductShare:
        return self._share(self._factors.from_seed(seed), _residues(seed, self._words))

    def answer(self, share: ProductShare, key: bytes) -> bytes:
        """As `Sharing.answer`: only ever one key for a report."""
        if share.statement != self._statement:
            raise ValueError("the share was read for another statement")
        weights = Stream(key, b"weights").fill(np.empty((_CHECKS, self._weights), np.uint32))
        factors = share.factors.payload
        opened = _open(
            factors[self._left], factors[self._right], self._is_square, share.payload, share.claims, weights
        )
        return self._factors.answer(share.factors, key) + opened.tobytes()

    def accepts(self, answers: Sequence[bytes]) -> bool:
        if not self._factors.accepts([answer[:-_OPENED_BYTES] for answer in answers]):
            return False
        parts = [np.frombuffer(answer[-_OPENED_BYTES:], "<u4").tolist() for answer in answers]
        opened = [sum(values) for values in zip(*parts, strict=True)]
        return not any((opened[k] * opened[k + 1] - opened[k + 2]) % PRIME for k in range(0, 3 * _CHECKS, 3))

    def flat(self, total: np.ndarray) -> np.ndarray:
        """A sum of lines, in the order of the statement's payload."""
        total = np.broadcast_to(total, self._line_words)
        if isinstance(self._statement, Square):
            return total
        table = total.reshape(self._statement.columns, -1).T
        return np.pad(table.ravel(), (0, self._statement.size - len(total)))

    def reduce(self, total: np.ndarray) -> np.ndarray:
        """The residues nearest to zero. A helper sends nothing else: its carries depend on the payloads."""
        return (total + LARGEST_SUM) % PRIME - LARGEST_SUM

    def _share(self, factors: Share, words: np.ndarray) -> ProductShare:
        return ProductShare(factors, words[: self._line_words], words[self._line_words :], self._statement)


def _residues(seed: bytes, count: int) -> np.ndarray:
    """Exactly uniform below the prime. Over a whole report, even the bias of 5 in 2^32 would be a leak."""
    stream = Stream(seed, b"residues")
    words = stream.fill(np.empty(count, np.uint32))
    while words.max(initial=0) >= PRIME:
        spoiled = words >= PRIME
        words[spoiled] = stream.fill(words[spoiled])
    words.flags.writeable = False  # like the leader's, which spares numba a second copy of each kernel
    return words


@kernel
def _subtract(words: np.ndarray, mask: np.ndarray) -> None:
    for i in lanes(len(mask)):
        words[i] = words[i] - mask[i] + np.uint32(PRIME) * np.uint32(words[i] < mask[i])


@kernel
def _multiply(left: np.ndarray, right: np.ndarray, is_square: bool, lines: np.ndarray) -> None:
    """Products within the limits fit 32 bits. Any others belong to a report that is rejected anyway."""
    at, narrow = 0, right.astype(np.int32)
    for i in range(len(left)):
        values, factor = narrow[(i + 1) * is_square :], np.int32(left[i])
        line = lines[at : at + len(values)]
        for j in lanes(len(values)):
            product = np.int32(factor * values[j])
            line[j] = product + (np.int64(PRIME) & product >> 31)
        at += len(values)


@kernel
def _claim(
    left: np.ndarray, right: np.ndarray, is_square: bool, blinds: np.ndarray, claims: np.ndarray
) -> None:
    width = 3 + len(left) + (0 if is_square else len(right))
    for k in range(_CHECKS):
        a, b = np.int64(blinds[2 * k]), np.int64(blinds[2 * k + 1 - is_square])
        own = claims[k * width : (k + 1) * width]
        own[0], own[1], own[2] = a, b, np.uint64(a) * np.uint64(b) % np.uint64(PRIME)
        for i in lanes(len(left)):
            own[3 + i] = b * left[i] % PRIME
        for j in lanes(width - 3 - len(left)):
            own[3 + len(left) + j] = a * right[j] % PRIME
    for i in range(len(claims) - _CHECKS * width):
        claims[_CHECKS * width + i] = left[i] * left[i] % PRIME


@kernel
def _dot(weights: np.ndarray, words: np.ndarray) -> int:
    """Modulo the prime, over the length of `weights`, of which only the low bits count."""
    total = 0
    for first in range(0, len(weights), _RUN):
        some, others, run = weights[first : first + _RUN], words[first:], np.uint64(0)
        for j in range(len(some)):
            run += np.uint64(some[j] & _WEIGHT_MASK) * np.uint64(others[j])
        total += int(np.int64(run % np.uint64(PRIME)))
    return total % PRIME


@kernel
def _open(
    left: np.ndarray,
    right: np.ndarray,
    is_square: bool,
    lines: np.ndarray,
    claims: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """For each check: a + r.left, b + s.right, and what the claims imply for their product."""
    count, width = len(left), 3 + weights.shape[1]
    left_words, right_words = (left % PRIME).astype(np.uint32), (right % PRIME).astype(np.uint32)
    folded, at = np.empty((_CHECKS, count), np.uint32), 0
    for i in range(count):
        first = i + 1 if is_square else count
        for k in range(_CHECKS):
            line = _dot(weights[k, first:], lines[at:])
            if is_square:
                diagonal = np.int64(weights[k, i] & _WEIGHT_MASK) * np.int64(claims[_CHECKS * width + i])
                line = (2 * line + diagonal) % PRIME
            folded[k, i] = line
        at += weights.shape[1] - first
    opened = np.empty((_CHECKS, 3), np.uint32)
    for k in range(_CHECKS):
        own, r, s = claims[k * width :], weights[k, :count], weights[k, count * (1 - is_square) :]
        blinded = _dot(weights[k], own[3:]) * (1 + is_square)
        opened[k, 0] = (np.int64(own[0]) + _dot(r, left_words)) % PRIME
        opened[k, 1] = (np.int64(own[1]) + _dot(s, right_words)) % PRIME
        opened[k, 2] = (np.int64(own[2]) + blinded + _dot(r, folded[k])) % PRIME
    return opened
