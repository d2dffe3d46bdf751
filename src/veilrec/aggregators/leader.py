"""How the server opens and closes a round under each aggregation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from veilrec.aggregators.helper import Helper, HelperTally
from veilrec.aggregators.key_holder import KeyHolder
from veilrec.aggregators.tallies import CkksTally, PlainTally, SharesTally, Tally
from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError
from veilrec.privacy.rounds import Round

T = TypeVar("T", bound=Tally)


class Aggregation(ABC, Generic[T]):
    def round_key(self, round_: Round) -> bytes:
        """What clients need, beside the round, to make a report."""
        return b""

    @abstractmethod
    def open(self, round_: Round) -> T:
        """An empty tally."""

    @abstractmethod
    def release(self, tally: T) -> np.ndarray:
        """The noisy sum, as a flat vector of integers."""


@dataclass
class Plain(Aggregation[PlainTally]):
    randomness: Randomness

    def open(self, round_: Round) -> PlainTally:
        return PlainTally(round_)

    def release(self, tally: PlainTally) -> np.ndarray:
        return tally.total + tally.round.aggregator_noise(self.randomness)


@dataclass
class Shares(Aggregation[SharesTally[HelperTally]]):
    randomness: Randomness
    verify_key: bytes = field(repr=False)
    helpers: Sequence[Helper]

    def open(self, round_: Round) -> SharesTally[HelperTally]:
        return SharesTally(round_, self.verify_key, [helper.open(round_) for helper in self.helpers])

    def release(self, tally: SharesTally[HelperTally]) -> np.ndarray:
        if any(part.accepted != tally.accepted for part in tally.helpers):
            raise RefusedError("the aggregators disagree on which reports to sum")
        total = tally.total + tally.round.aggregator_noise(self.randomness)
        for helper, part in zip(self.helpers, tally.helpers, strict=True):
            total += helper.release(part)
        return total


@dataclass
class Encrypted(Aggregation[CkksTally]):
    key_holder: KeyHolder

    def round_key(self, round_: Round) -> bytes:
        return self.key_holder.round_key(round_)

    def open(self, round_: Round) -> CkksTally:
        return CkksTally(round_, self.key_holder.token_reader(round_))

    def release(self, tally: CkksTally) -> np.ndarray:
        return self.key_holder.release(tally.round, tally.tokens, tally.total.to_bytes())
