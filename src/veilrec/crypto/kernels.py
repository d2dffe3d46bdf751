"""The integer loops of the proofs, in the notation of docs/reference/proofs.md. Callers check every length.

A claim vector holds, for a matrix X of m rows and a blind w: the diagonal of X X^T, then X w, then w.w.
"""

import math
from typing import Any

import numpy as np

from veilrec.crypto.ring import WORDS, lift, load, store
from veilrec.jit import kernel, lanes

CHALLENGE_BITS = 42
SLACK = 9  # greedy square roots exhaust any integer below 4 x 10^26 in this many steps
BLIND_LIMBS = 16  # 16-bit pieces of one ring element

_HALF = CHALLENGE_BITS // 2
_HALF_MASK = (1 << _HALF) - 1
_WORD_MASK = (1 << 32) - 1
_RUN = 1024  # this many products of 32 and 21 bits fit an int64


def ring_sum(vectors: list[np.ndarray]) -> np.ndarray:
    total = vectors[0].copy()
    for vector in vectors[1:]:
        _add_to(total, vector)
    return total


@kernel
def _add_to(total: np.ndarray, vector: np.ndarray) -> None:
    for i in range(len(total) // WORDS):
        store(total, i, load(total, i) + load(vector, i))


@kernel
def subtract_from(total: np.ndarray, vector: np.ndarray) -> None:
    for i in range(len(total) // WORDS):
        store(total, i, load(total, i) - load(vector, i))


@kernel
def _squared_norm(vector: np.ndarray, start: int, stop: int) -> Any:
    total = lift(0)
    for i in range(start, stop):
        total += load(vector, i) * load(vector, i)
    return total


@kernel
def _join(low_low: int, low_high: int, high_low: int, high_high: int) -> Any:
    """A sum of challenge x word products, from the sums of the products of their halves."""
    low = lift(low_low) + lift(high_low) * lift(1 << _HALF)
    high = lift(low_high) + lift(high_high) * lift(1 << _HALF)
    return low + high * lift(1 << 32)


@kernel
def used_columns(payload: np.ndarray, edges: np.ndarray, columns: int) -> np.ndarray:
    """The columns of X that are not all zeros."""
    bits = np.zeros(columns, np.int64)
    for i in range(len(edges) - 1):
        row = payload[edges[i] : edges[i + 1]]
        for j in lanes(len(row)):
            bits[j] |= row[j]
    return np.flatnonzero(bits)


@kernel
def stack_tile(
    payload: np.ndarray, edges: np.ndarray, blind: np.ndarray, columns: np.ndarray, tile: np.ndarray
) -> None:
    """Write those columns of X as floats, and below them the limbs of their blinds."""
    rows = len(edges) - 1
    for i in range(rows):
        row, target = payload[edges[i] : edges[i + 1]], tile[i]
        within = np.searchsorted(columns, len(row))
        for j in lanes(within):
            target[j] = row[np.uint64(columns[j])]
        target[within:] = 0
    limbs = blind.view(np.uint16)
    for k in range(BLIND_LIMBS):
        target = tile[rows + k]
        for j in lanes(len(columns)):
            target[j] = limbs[np.uint64(BLIND_LIMBS * columns[j] + k)]


@kernel
def _integer(product: float) -> int:
    """Clamped, since a false statement's products can be of any size."""
    return int(min(max(product, -(2.0**53)), 2.0**53))


@kernel
def claim_matrix(products: np.ndarray, blind: np.ndarray, claims: np.ndarray, pairs: np.ndarray) -> None:
    """Fill the claims and the strict upper triangle of X X^T from the stacked tiles' Gram matrix."""
    rows = len(products) - BLIND_LIMBS
    pair = 0
    for i in range(rows):
        store(claims, i, lift(_integer(products[i, i])))
        blinded = lift(0)
        for k in range(BLIND_LIMBS - 1, -1, -1):
            blinded = blinded * lift(1 << 16) + lift(_integer(products[i, rows + k]))
        store(claims, rows + i, blinded)
        for j in range(i + 1, rows):
            store(pairs, pair, lift(_integer(products[i, j])))
            pair += 1
    store(claims, 2 * rows, _squared_norm(blind, 0, len(blind) // WORDS))


@kernel
def claim_column(root: np.ndarray, blind: np.ndarray, claims: np.ndarray) -> None:
    for i in range(len(root)):
        store(claims, i, lift(root[i]) * lift(root[i]))
        store(claims, len(root) + i, lift(root[i]) * load(blind, 0))
    store(claims, 2 * len(root), _squared_norm(blind, 0, 1))


@kernel
def _room(claims: np.ndarray, groups: np.ndarray, squared_limits: np.ndarray) -> np.ndarray:
    """Each squared limit less the claims of its group. The first covers every group that is not negative."""
    room = np.empty(WORDS * len(squared_limits), np.int64)
    for k in range(len(squared_limits)):
        store(room, k, lift(squared_limits[k]))
    for i in range(len(groups)):
        if groups[i] >= 0:
            store(room, 0, load(room, 0) - load(claims, i))
        if groups[i]:
            store(room, abs(groups[i]), load(room, abs(groups[i])) - load(claims, i))
    return room


@kernel
def claim_slack(
    claims: np.ndarray,
    groups: np.ndarray,
    squared_limits: np.ndarray,
    blind: np.ndarray,
    slack: np.ndarray,
    slack_claims: np.ndarray,
) -> None:
    """For each limit, find s whose squared norm is the room left under it, and claim s.w and w.w."""
    room = _room(claims, groups, squared_limits)
    for k in range(len(squared_limits)):
        rest = min(max(room[WORDS * k], 0), squared_limits[k])
        blinded = lift(0)
        for j in range(SLACK * k, SLACK * (k + 1)):
            slack[j] = int(math.sqrt(rest))  # exact up to 2^52
            rest -= slack[j] * slack[j]
            blinded += lift(slack[j]) * load(blind, j)
        store(slack_claims, 2 * k, blinded)
        store(slack_claims, 2 * k + 1, _squared_norm(blind, SLACK * k, SLACK * (k + 1)))


@kernel
def open_matrix(words: np.ndarray, edges: np.ndarray, challenge: np.ndarray, opened: np.ndarray) -> None:
    """Add r^T X to `opened`."""
    rows, columns = len(challenge), len(opened) // WORDS
    sums = np.empty((4, min(columns, _RUN // 2)), np.int64)
    low_low, low_high, high_low, high_high = sums[0], sums[1], sums[2], sums[3]
    for first in range(0, columns, sums.shape[1]):
        width = min(sums.shape[1], columns - first)
        sums[:] = 0
        for i in range(rows):
            low, high = challenge[i] & _HALF_MASK, challenge[i] >> _HALF & _HALF_MASK
            row = words[edges[i] + first : edges[i + 1]][:width]
            for j in range(len(row)):
                bottom, top = row[j] & _WORD_MASK, row[j] >> 32
                low_low[j] += low * bottom
                low_high[j] += low * top
                high_low[j] += high * bottom
                high_high[j] += high * top
        for j in range(width):
            folded = _join(low_low[j], low_high[j], high_low[j], high_high[j])
            store(opened, first + j, load(opened, first + j) + folded)


@kernel
def weigh_elements(pairs: np.ndarray, challenge: np.ndarray) -> np.ndarray:
    """The sum of r_i r_j pairs_ij over i < j."""
    rows, total, pair = len(challenge), lift(0), 0
    for i in range(rows):
        inner = lift(0)
        for j in range(i + 1, rows):
            inner += lift(challenge[j] & (2**CHALLENGE_BITS - 1)) * load(pairs, pair)
            pair += 1
        total += lift(challenge[i]) * inner
    cross = np.empty(WORDS, np.int64)
    store(cross, 0, total)
    return cross


@kernel
def weigh_words(pairs: np.ndarray, challenge: np.ndarray) -> np.ndarray:
    """As `weigh_elements`, where the pairs are int64 words."""
    total, pair = lift(0), 0
    for i in range(len(challenge)):
        for first in range(i + 1, len(challenge), _RUN):
            weights = challenge[first : first + _RUN]
            row = pairs[pair : pair + len(weights)]
            pair += len(weights)
            low_low = low_high = high_low = high_high = 0
            for j in range(len(weights)):
                low, high = weights[j] & _HALF_MASK, weights[j] >> _HALF & _HALF_MASK
                bottom, top = row[j] & _WORD_MASK, row[j] >> 32
                low_low += low * bottom
                low_high += low * top
                high_low += high * bottom
                high_high += high * top
            total += lift(challenge[i]) * _join(low_low, low_high, high_low, high_high)
    cross = np.empty(WORDS, np.int64)
    store(cross, 0, total)
    return cross


@kernel
def predict_matrix(claims: np.ndarray, cross: np.ndarray, challenge: np.ndarray, norms: np.ndarray) -> None:
    """Set norms[0] to what the claims imply for the squared norm of w + r^T X."""
    rows = len(challenge)
    total = load(claims, 2 * rows) + lift(2) * load(cross, 0)
    for i in range(rows):
        r = lift(challenge[i] & (2**CHALLENGE_BITS - 1))
        total += r * (r * load(claims, i) + lift(2) * load(claims, rows + i))
    store(norms, 0, total)


@kernel
def open_slack(
    claims: np.ndarray,
    groups: np.ndarray,
    squared_limits: np.ndarray,
    slack: np.ndarray,
    slack_claims: np.ndarray,
    challenge: int,
    opened: np.ndarray,
    norms: np.ndarray,
) -> None:
    """Add r s to `opened`, and set norms[1:] to what the claims imply for each squared norm of w + r s."""
    r = lift(challenge)
    for j in range(len(slack)):
        store(opened, j, load(opened, j) + r * lift(slack[j]))
    room = _room(claims, groups, squared_limits)
    for k in range(len(squared_limits)):
        linear = r * load(room, k) + lift(2) * load(slack_claims, 2 * k)
        store(norms, 1 + k, r * linear + load(slack_claims, 2 * k + 1))


@kernel
def norms_match(opened: np.ndarray, columns: int, norms: np.ndarray) -> bool:
    """Whether the opened matrix combination, and each opened slack after it, has its predicted norm."""
    errors = np.empty_like(norms)
    store(errors, 0, _squared_norm(opened, 0, columns) - load(norms, 0))
    for k in range(len(norms) // WORDS - 1):
        start = columns + SLACK * k
        store(errors, 1 + k, _squared_norm(opened, start, start + SLACK) - load(norms, 1 + k))
    return not errors.any()
