"""Additive shares of an int64 payload, with a proof about it that the aggregators check together.

Each helper's share is a seed. The leader's is little-endian int64 words: payload | witness | proof | seed.
"""

from collections.abc import Callable, Sequence

import numpy as np

from veilrec.crypto import kernels
from veilrec.crypto.proofs import BoundedProof, FactorsProof, GramProof, Share, SquareProof
from veilrec.crypto.randomness import SEED_BYTES, Randomness, Stream
from veilrec.crypto.statements import Bounded, Factors, Square, Statement, Unchecked
from veilrec.errors import ReportError, SettingsError
from veilrec.jit import kernel, lanes

__all__ = ["Bounded", "Share", "Sharing", "Square", "Statement", "Unchecked", "plus"]

_TILE_WORDS = 1 << 15  # small enough to stay in cache between AES and the arithmetic on it
_PROOFS: dict[type, Callable[..., GramProof]] = {
    Bounded: BoundedProof,
    Square: SquareProof,
    Factors: FactorsProof,
}


class Sharing:
    """Splits payloads between a leader and its helpers, and checks `statement` on the shares."""

    def __init__(self, statement: Statement, helpers: int) -> None:
        if helpers < 1:
            raise SettingsError("secret sharing needs at least one helper")
        self._helpers = helpers
        self._size = self._integer_words = self._share_words = statement.size
        self._gram: GramProof | None = None
        self._shift = self._blind_words = self._answer_bytes = 0
        self.leader_bytes = 8 * statement.size
        self.leak = 0.0  # what one report adds to delta, against a report of zeros
        if not isinstance(statement, Unchecked):
            self._gram = _PROOFS[type(statement)](statement)
            # The helpers' words add up to at most 2^62 in size, so an honest leader's word never wraps.
            self._shift = 1 + (helpers - 1).bit_length()
            self._integer_words += self._gram.witness_words
            self._share_words = self._integer_words + self._gram.proof_words
            self._blind_words, self._answer_bytes = self._gram.blind_words, 8 * self._gram.answer_words
            self.leader_bytes = 8 * self._share_words + SEED_BYTES
            self.leak = self._gram.distance / 2 ** (64 - self._shift)

    def split(
        self, payload: np.ndarray, randomness: Randomness, root: np.ndarray | None = None
    ) -> tuple[bytes, list[bytes]]:
        """The leader's share and each helper's seed. A false statement gives a report that is rejected."""
        payload = np.ascontiguousarray(
            payload.astype(np.int64, casting="safe", copy=False).reshape(self._size)
        )
        seeds = [randomness.key() for _ in range(self._helpers)]
        streams = [_expand(seed) for seed in seeds]
        words = np.empty(self.leader_bytes // 8, np.int64)
        masked, witness, proof = self._parts(words)
        if self._gram:
            leader_seed = randomness.key()
            words[self._share_words :] = np.frombuffer(leader_seed, np.int64)
            blinds = [stream.words(self._blind_words) for stream in [_expand(leader_seed), *streams]]
            self._gram.prove(Share(payload, witness, proof, kernels.ring_sum(blinds), True), root)
        for stream in streams:
            self._mask(payload, stream, masked)
            payload = masked
            if self._gram:
                self._mask(witness, stream, witness)
                kernels.subtract_from(proof, stream.words(len(proof)))
        return words.tobytes(), seeds

    def from_leader(self, share: bytes) -> Share:
        words = _read_words(share, self.leader_bytes, "leader's share")
        blind = _expand(share[8 * self._share_words :]).words(self._blind_words)
        return Share(*self._parts(words), blind, True)

    def from_seed(self, seed: bytes) -> Share:
        stream = _expand(seed)
        blind, words = stream.words(self._blind_words), np.empty(self._share_words, np.int64)
        for start in range(0, self._share_words, _TILE_WORDS):
            stream.fill(words[start : start + _TILE_WORDS])
            if self._shift:
                _shift_right(words[start : min(start + _TILE_WORDS, self._integer_words)], self._shift)
        words.flags.writeable = False  # like the leader's, which spares numba a second copy of each kernel
        return Share(*self._parts(words), blind, False)

    def answer(self, share: Share, key: bytes) -> bytes:
        """This aggregator's part of the check, under a 32-byte `key` that the client cannot predict.

        Every aggregator must use the same key, and only ever one key for a report: answers under two keys
        reveal part of the payload.
        """
        if not self._gram:
            return b""
        lengths = len(share.payload), len(share.witness), len(share.proof)
        if lengths != (self._size, self._gram.witness_words, self._gram.proof_words):
            raise ValueError("the share was read for another statement")
        return self._gram.answer(share, key).tobytes()

    def accepts(self, answers: Sequence[bytes]) -> bool:
        """Whether the statement holds, given every aggregator's answer in any order."""
        if len(answers) != self._helpers + 1:
            raise ReportError(f"a report has {len(answers)} answers, not {self._helpers + 1}")
        vectors = [_read_words(answer, self._answer_bytes, "proof's answer") for answer in answers]
        return self._gram is None or self._gram.accepts(vectors)

    def flat(self, total: np.ndarray) -> np.ndarray:
        """A sum of payloads, in the order of the flat vector. Here they have that order already."""
        return total

    def reduce(self, total: np.ndarray) -> np.ndarray:
        """A sum of shares and noise, as it may be sent or read. 64-bit words have wrapped by themselves."""
        return total

    def _parts(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return (
            words[: self._size],
            words[self._size : self._integer_words],
            words[self._integer_words : self._share_words],
        )

    def _mask(self, values: np.ndarray, stream: Stream, masked: np.ndarray) -> None:
        space = np.empty(min(len(values), _TILE_WORDS), np.int64)
        for start in range(0, len(values), _TILE_WORDS):
            tile = slice(start, start + _TILE_WORDS)
            _subtract_shifted(
                values[tile], stream.fill(space[: len(values) - start]), self._shift, masked[tile]
            )


def plus(total: np.ndarray | int, payload: np.ndarray) -> np.ndarray:
    """A running sum, which starts at 0 and is then added to in place."""
    if isinstance(total, int):
        return payload.astype(np.int64) + total
    if len(total) != len(payload):
        raise ValueError("the share was read for another statement")
    _add(total, payload)
    return total


def _expand(seed: bytes) -> Stream:
    """An aggregator's blind, followed by a helper's share."""
    return Stream(seed, b"share")


def _read_words(content: bytes, expected: int, name: str) -> np.ndarray:
    if len(content) != expected:
        raise ReportError(f"a {name} has {len(content):,} bytes, not {expected:,}")
    return np.frombuffer(content, np.int64)


@kernel
def _add(total: np.ndarray, payload: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += np.int64(payload[i])


@kernel
def _shift_right(words: np.ndarray, shift: int) -> None:
    for i in range(len(words)):
        words[i] >>= shift


@kernel
def _subtract_shifted(values: np.ndarray, mask: np.ndarray, shift: int, masked: np.ndarray) -> None:
    for i in lanes(len(mask)):
        masked[i] = values[i] - (mask[i] >> shift)
