"""Additive shares of an int64 payload, with a proof about it that the aggregators check together.

Each helper's share is a seed. The leader's is little-endian int64 words: payload | witness | proof | seed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import njit

from veilrec.crypto import kernels
from veilrec.crypto.proofs import BoundedProof, GramProof, SquareProof
from veilrec.crypto.randomness import SEED_BYTES, Randomness, Stream
from veilrec.crypto.statements import Bounded, Square, Statement, Unchecked
from veilrec.errors import ReportError, SettingsError

__all__ = ["Bounded", "Share", "Sharing", "Square", "Statement", "Unchecked"]

_TILE_WORDS = 1 << 15  # small enough to stay in cache between AES and the arithmetic on it


@dataclass(frozen=True, slots=True, eq=False)
class Share:
    """What one aggregator holds of one report. Payloads add up, with wrapping, to the client's."""

    payload: np.ndarray
    witness: np.ndarray
    proof: np.ndarray
    seed: bytes
    leads: bool


class Sharing:
    """Splits payloads between a leader and its helpers, and checks `statement` on the shares."""

    def __init__(self, statement: Statement, helpers: int) -> None:
        if helpers < 1:
            raise SettingsError("Secret sharing needs at least one helper.")
        self.statement = statement
        self.helpers = helpers
        self._size = statement.size
        self._gram: GramProof | None = None
        self._shift = 0
        self._integer_words = self._share_words = statement.size
        self.leader_bytes = 8 * statement.size
        self.answer_bytes = 0
        self.leak = 0.0  # what one report adds to delta, against a report of zeros
        if not isinstance(statement, Unchecked):
            self._gram = BoundedProof(statement) if isinstance(statement, Bounded) else SquareProof(statement)
            # The helpers' words add up to at most 2^62 in size, so an honest leader's word never wraps.
            self._shift = 1 + (helpers - 1).bit_length()
            self._integer_words += self._gram.witness_words
            self._share_words = self._integer_words + self._gram.proof_words
            self.leader_bytes = 8 * self._share_words + SEED_BYTES
            self.answer_bytes = 8 * self._gram.answer_words
            self.leak = self._gram.distance / 2 ** (64 - self._shift)

    def split(
        self, payload: np.ndarray, randomness: Randomness, root: np.ndarray | None = None
    ) -> tuple[memoryview, list[bytes]]:
        """The leader's share and each helper's seed. A false statement gives a report that is rejected."""
        payload = np.ascontiguousarray(payload.astype(np.int64, casting="safe", copy=False)).reshape(
            self._size
        )
        seeds = [randomness.key() for _ in range(self.helpers)]
        words = np.empty(self.leader_bytes // 8, np.int64)
        masked, witness, proof = self._parts(words)
        if self._gram:
            leader_seed = randomness.key()
            words[self._share_words :] = np.frombuffer(leader_seed, np.int64)
            self._gram.prove(payload, root, [leader_seed, *seeds], witness, proof)
        for seed in seeds:
            stream = Stream(seed, b"share")
            self._mask(payload, stream, masked)
            payload = masked
            if self._gram:
                self._mask(witness, stream, witness)
                kernels.subtract_from(proof, stream.words(len(proof)))
        return words.view(np.uint8).data, seeds

    def from_leader(self, buffer: bytes | bytearray | memoryview) -> Share:
        """A view of `buffer`, which should be 8-byte aligned: any other is copied."""
        words = _read_words(buffer, self.leader_bytes, "leader's share")
        return Share(*self._parts(words), words[self._share_words :].tobytes(), True)

    def from_seed(self, seed: bytes) -> Share:
        if len(seed) != SEED_BYTES:
            raise ReportError(f"A helper's seed has {len(seed):,} bytes, not {SEED_BYTES}.")
        stream = Stream(seed, b"share")
        words = np.empty(self._share_words, np.int64)
        for start in range(0, self._share_words, _TILE_WORDS):
            stream.fill(words[start : start + _TILE_WORDS])
            if self._shift:
                _narrow(words[start : min(start + _TILE_WORDS, self._integer_words)], self._shift)
        words.flags.writeable = False
        return Share(*self._parts(words), seed, False)

    def answer(self, share: Share, key: bytes) -> bytes:
        """This aggregator's part of the check, under a 32-byte `key` that the client cannot predict.

        Every aggregator must use the same key, and only ever one key for a report: answers under two keys
        reveal part of the payload.
        """
        if not self._gram:
            return b""
        if len(key) != SEED_BYTES:
            raise ValueError(f"A challenge key has {SEED_BYTES} bytes.")
        if (len(share.payload), len(share.witness), len(share.proof)) != (
            self._size,
            self._gram.witness_words,
            self._gram.proof_words,
        ):
            raise ValueError("The share was read for another statement.")
        answer = self._gram.answer(share.payload, share.witness, share.proof, share.seed, share.leads, key)
        return answer.tobytes()

    def accepts(self, answers: Sequence[bytes]) -> bool:
        """Whether the statement holds, given every aggregator's answer in any order."""
        if len(answers) != self.helpers + 1:
            raise ReportError(f"A report has {len(answers)} answers, not {self.helpers + 1}.")
        vectors = [_read_words(answer, self.answer_bytes, "proof's answer") for answer in answers]
        return self._gram is None or self._gram.accepts(vectors)

    def _parts(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return (
            words[: self._size],
            words[self._size : self._integer_words],
            words[self._integer_words : self._share_words],
        )

    def _mask(self, values: np.ndarray, stream: Stream, masked: np.ndarray) -> None:
        space = np.empty(min(len(values), _TILE_WORDS), np.int64)
        for start in range(0, len(values), _TILE_WORDS):
            mask, tile = stream.fill(space[: len(values) - start]), slice(start, start + _TILE_WORDS)
            if self._shift:
                _narrow(mask, self._shift)
            np.subtract(values[tile], mask, out=masked[tile])


def _read_words(buffer: bytes | bytearray | memoryview, expected: int, name: str) -> np.ndarray:
    length = memoryview(buffer).nbytes
    if length != expected:
        raise ReportError(f"A {name} has {length:,} bytes, not {expected:,}.")
    words = np.frombuffer(buffer, np.int64)
    if not words.flags.aligned:
        words = words.copy()
    words.flags.writeable = False  # also spares numba a second compilation of each kernel
    return words


@njit(cache=True)
def _narrow(words: np.ndarray, shift: int) -> None:
    for i in range(len(words)):
        words[i] >>= shift
