"""The Gram-matrix proof of a statement about norms, on additive shares: docs/reference/proofs.md.

The construction has had no independent review. All vectors here are flat int64 arrays:

    witness   integers, shared like the payload:  slack | root (Square) or pairs (Factors)
    proof     ring elements:                      claims | slack claims | pairs (Bounded)
    blind     ring elements:                      one a column | one a slack entry
    answer    ring elements:                      opened, laid out like the blind | predicted squared norms
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from veilrec.crypto import kernels
from veilrec.crypto.kernels import BLIND_LIMBS, CHALLENGE_BITS, SLACK
from veilrec.crypto.randomness import Stream
from veilrec.crypto.ring import WORDS
from veilrec.crypto.statements import Bounded, Factors, Square

_MOST_PIECES = 48  # with the 16 limbs of the blind, a height that BLAS takes in whole blocks
_TILE_COLUMNS = 512


class Share(NamedTuple):
    """What one aggregator holds of one report. Payloads add up, with wrapping, to the client's."""

    payload: np.ndarray
    witness: np.ndarray
    proof: np.ndarray
    blind: np.ndarray
    leads: bool


class GramProof(ABC):
    """Proves limits on the norm of a matrix X, and on the norms of groups of its rows."""

    witness_words: int
    proof_words: int
    distance: float  # the largest L1 distance of a valid payload and witness from those of a zero payload

    def __init__(
        self,
        groups: np.ndarray,
        columns: int,
        limit: int,
        group_limit: int | None,
        tail_limit: int | None = None,
    ) -> None:
        """`groups` numbers each row's group from 0. With `tail_limit`, one more row has that limit alone."""
        limits = [limit] if group_limit is None else [limit] + [group_limit] * (int(groups.max()) + 1)
        self._groups = groups = np.zeros_like(groups) if group_limit is None else groups + 1
        if tail_limit is not None:
            self._groups = groups = np.append(groups, -len(limits))
            limits.append(tail_limit)
        self._squared_limits = np.array(limits, np.int64) ** 2
        self._columns = columns
        self._slack_words = SLACK * len(limits)
        self._claims = slice(WORDS * (2 * len(groups) + 1))
        self._slack_claims = slice(self._claims.stop, self._claims.stop + WORDS * 2 * len(limits))
        self.witness_words = self._slack_words
        self.proof_words = self._slack_claims.stop
        self.blind_words = WORDS * (columns + self._slack_words)
        self.answer_words = self.blind_words + WORDS * (1 + len(limits))
        self.distance = float(SLACK * sum(limits))

    def prove(self, clear: Share, root: np.ndarray | None) -> None:
        """Fill in the witness and the proof, given the payload and the sum of every aggregator's blind."""
        self._claim(clear, root, clear.blind[: WORDS * self._columns])
        kernels.claim_slack(
            clear.proof,
            self._groups,
            self._squared_limits,
            clear.blind[WORDS * self._columns :],
            clear.witness,
            clear.proof[self._slack_claims],
        )

    def answer(self, share: Share, key: bytes) -> np.ndarray:
        """One aggregator's share of the answer to the challenge that `key` expands to."""
        challenge = Stream(key, b"challenge").words(len(self._groups)) & (2**CHALLENGE_BITS - 1)
        answer = np.empty(self.answer_words, np.int64)
        opened, norms = answer[: self.blind_words], answer[self.blind_words :]
        opened[:] = share.blind
        cross = self._open(share, challenge, opened[: WORDS * self._columns])
        kernels.predict_matrix(share.proof, cross, challenge, norms)
        kernels.open_slack(
            share.proof,
            self._groups,
            self._squared_limits * share.leads,  # a public constant belongs in one share only
            share.witness[: self._slack_words],
            share.proof[self._slack_claims],
            challenge[0],
            opened[WORDS * self._columns :],
            norms,
        )
        return answer

    def accepts(self, answers: list[np.ndarray]) -> bool:
        total = kernels.ring_sum(answers)
        return kernels.norms_match(total, self._columns, total[self.blind_words :])

    @abstractmethod
    def _claim(self, clear: Share, root: np.ndarray | None, blind: np.ndarray) -> None:
        """Fill in everything but the slack and its claims."""

    @abstractmethod
    def _open(self, share: Share, challenge: np.ndarray, opened: np.ndarray) -> np.ndarray:
        """Add r^T X to `opened`, and return the sum over i < j of r_i r_j times the claimed X_i . X_j."""


class BoundedProof(GramProof):
    """X is the payload, with each row that has a limit of its own cut into pieces of near-equal length."""

    def __init__(self, statement: Bounded) -> None:
        self._edges, groups = _pieces(statement)
        super().__init__(groups, int(np.diff(self._edges).max()), statement.limit, statement.row_limit)
        self._pairs = slice(self.proof_words, self.proof_words + WORDS * math.comb(len(groups), 2))
        self.proof_words = self._pairs.stop
        self.distance += math.sqrt(statement.size) * statement.limit

    def _claim(self, clear: Share, root: np.ndarray | None, blind: np.ndarray) -> None:
        products = _products(clear.payload, self._edges, blind)
        kernels.claim_matrix(products, blind, clear.proof, clear.proof[self._pairs])

    def _open(self, share: Share, challenge: np.ndarray, opened: np.ndarray) -> np.ndarray:
        kernels.open_matrix(share.payload, self._edges, challenge, opened)
        return kernels.weigh_elements(share.proof[self._pairs], challenge)


class FactorsProof(GramProof):
    """As `BoundedProof`, with the tail as a last row. The pairs are small enough to be shared as integers."""

    def __init__(self, statement: Factors) -> None:
        limit, tail = statement.limit, statement.tail
        edges, groups = _pieces(statement)
        self._edges = np.append(edges, statement.size) if tail else edges
        columns, rows = int(np.diff(self._edges).max()), len(self._edges) - 1
        super().__init__(groups, columns, limit, statement.row_limit, statement.tail_limit if tail else None)
        self.witness_words += math.comb(rows, 2)
        norm = math.hypot(limit, statement.tail_limit)
        self.distance += (rows - 1) * norm**2 / 2 + math.sqrt(statement.size) * norm

    def _claim(self, clear: Share, root: np.ndarray | None, blind: np.ndarray) -> None:
        pairs = np.empty(WORDS * (self.witness_words - self._slack_words), np.int64)
        kernels.claim_matrix(_products(clear.payload, self._edges, blind), blind, clear.proof, pairs)
        clear.witness[self._slack_words :] = pairs[::WORDS]

    def _open(self, share: Share, challenge: np.ndarray, opened: np.ndarray) -> np.ndarray:
        kernels.open_matrix(share.payload, self._edges, challenge, opened)
        return kernels.weigh_words(share.witness[self._slack_words :], challenge)


class SquareProof(GramProof):
    """X is the root, as one column, and the payload is the claim about the products of its rows."""

    def __init__(self, statement: Square) -> None:
        length, limit = statement.length, statement.limit
        super().__init__(np.arange(length) % statement.blocks, 1, limit, statement.block_limit)
        self._edges = np.arange(length + 1)
        self.witness_words += length
        self.distance += (length - 1) * limit**2 / 2 + math.sqrt(length) * limit

    def _claim(self, clear: Share, root: np.ndarray | None, blind: np.ndarray) -> None:
        clear.witness[self._slack_words :] = 0 if root is None else root
        kernels.claim_column(clear.witness[self._slack_words :], blind, clear.proof)

    def _open(self, share: Share, challenge: np.ndarray, opened: np.ndarray) -> np.ndarray:
        kernels.open_matrix(share.witness[self._slack_words :], self._edges, challenge, opened)
        return kernels.weigh_words(share.payload, challenge)


def _pieces(statement: Bounded | Factors) -> tuple[np.ndarray, np.ndarray]:
    """Where the pieces of the matrix start and end, and the bounded row of each."""
    size, rows = statement.rows * statement.columns, 1 if statement.row_limit is None else statement.rows
    # The proof grows with the square of the piece count, and the answer with the piece length.
    pieces = rows * max(1, min(_MOST_PIECES, round(size ** (1 / 3))) // rows)
    return np.arange(pieces + 1) * size // pieces, np.arange(pieces) * rows // pieces


def _products(payload: np.ndarray, edges: np.ndarray, blind: np.ndarray) -> np.ndarray:
    """The Gram matrix of the rows of X and the limbs of the blind, right in the rows of X alone."""
    height, used = len(edges) - 1 + BLIND_LIMBS, kernels.used_columns(payload, edges, len(blind) // WORDS)
    products = np.zeros((height, height))
    for first in range(0, len(used), _TILE_COLUMNS):
        columns = used[first : first + _TILE_COLUMNS]
        tile = np.empty((height, len(columns)))
        kernels.stack_tile(payload, edges, blind, columns, tile)
        products += tile @ tile.T
    return products
