"""The public terms of a round. Every party derives its bounds and noise from these alone."""

import hashlib
import math
import operator
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from veilrec.crypto.ckks import Ckks
from veilrec.crypto.noise import discrete_gaussian, discrete_laplace
from veilrec.crypto.products import LARGEST_SUM, ProductSharing
from veilrec.crypto.randomness import Randomness
from veilrec.crypto.shares import Bounded, Sharing, Square, Unchecked
from veilrec.crypto.statements import Outer
from veilrec.errors import RefusedError
from veilrec.privacy.accounting import Mechanism, Release
from veilrec.privacy.clipping import Bounds
from veilrec.privacy.contribution import Shape
from veilrec.privacy.ledger import Charge
from veilrec.privacy.options import Aggregation, NoisePlace

PRECISION = 1 << 22
# A discrete Gaussian is a rounded continuous one with this much less variance (docs/reference/privacy.md).
_ROUNDING_VARIANCE = 16
# Laplace noise has sqrt(2) times its scale as deviation.
_DEVIATIONS = {"gaussian": 1.0, "laplace": math.sqrt(2)}
# Noise of either kind passes this many deviations with a chance under 2^-64.
_NOISE_ROOM = 32
# The coarsest integers that a square, and a product of two factors, may take in order to be compact.
_LEAST_SQUARE_LIMIT, _LEAST_OUTER_LIMIT = 1 << 18, 1 << 15


class ProtocolTerms(BaseModel):
    """What a federation agrees on once. A party refuses any round whose protocol is not its own."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_bytes="hex", val_json_bytes="hex")

    federation: str = ""
    """The digest of a deployment's terms. Through a round's digest, it is in all that is sealed or signed."""
    aggregation: Aggregation = "shares"
    helper_keys: tuple[bytes, ...] = ()
    """Under `shares`, each helper's public sealing key."""
    key_holder: bytes = b""
    """Under `ckks`, the key holder's public signing key."""
    noise_at: NoisePlace = "aggregators"
    mechanism: Mechanism = "gaussian"
    verify: bool = False
    silos: bool = False
    min_cohort: PositiveInt = 1
    period_days: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None
    """If set, the budget is for the interactions of each period of this length."""
    period: NonNegativeInt | None = None
    """The period that a job learns from. It is the one term that a job chooses."""

    def agrees(self, other: Self) -> bool:
        return self == other.model_copy(update={"period": self.period})

    def noise_draws(self, reports: int) -> int:
        """How many parties each add the full noise to a sum."""
        if self.noise_at != "aggregators":
            return reports
        return 1 + len(self.helper_keys) if self.aggregation == "shares" else 1

    def noise_std(self, multiplier: float, reports: int) -> float:
        """The deviation of all their noise together, in units of one user's bound."""
        return multiplier * _DEVIATIONS[self.mechanism] * math.sqrt(self.noise_draws(reports))


class Round(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_bytes="hex", val_json_bytes="hex")

    version: Literal[1] = 1
    protocol: ProtocolTerms
    task: Annotated[str, Field(pattern="^[0-9a-f]{1,64}$")]
    index: Annotated[NonNegativeInt, Field(lt=1 << 32)]
    release: Release
    shape: Shape
    limit: Annotated[int, Field(ge=1 << 12, le=PRECISION)] = PRECISION
    """One user's bound, in integer units."""
    cohort: Annotated[PositiveInt, Field(lt=1 << 32)]
    """The most reports that the sum may hold."""
    reach: Annotated[float, Field(ge=1, le=1e15)] = 1.0
    """The largest norm of an honest report, over `limit`: a silo's users and a client's noise raise it."""
    compact: bool = Field(default=False, exclude_if=operator.not_)
    """Whether reports are shared modulo a 32-bit prime. Older rounds keep their text and digest."""

    def __reduce__(self) -> tuple[object, ...]:
        return read_round, (self.model_dump_json(),)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.release.mechanism != self.protocol.mechanism:
            raise ValueError("the release's mechanism is not the protocol's")
        if self.is_sampled and self.protocol.noise_at != "silo":
            raise ValueError("only a silo can take several steps, or hide its sample")
        if self.compact and not (self._has_products and self._largest_sum <= LARGEST_SUM):
            raise ValueError("only verified products whose sum fits 32 bits can be compact")
        return self

    def compacted(self) -> "Round":
        """This round with compact reports, unless its sum would then need too coarse integers."""
        if not self._has_products:
            return self
        # Bounds are rounded, so they are not quite in proportion to the limit.
        fitting = int(0.99 * self.limit * LARGEST_SUM / self._largest_sum)
        if fitting < min(self.limit, _LEAST_SQUARE_LIMIT if self.shape.square else _LEAST_OUTER_LIMIT):
            return self
        try:
            return Round.model_validate(
                self.model_dump() | {"compact": True, "limit": min(self.limit, fitting)}
            )
        except ValidationError:  # a block's bound is never below one step, however tiny the cap
            return self

    @property
    def _has_products(self) -> bool:
        is_verified = self.protocol.verify and self.protocol.aggregation == "shares"
        return is_verified and (self.shape.square or self.shape.is_outer)

    @property
    def _largest_sum(self) -> float:
        """No entry of a verified sum is larger, with its noise."""
        scale = self.release.noise_multiplier * self.limit + math.sqrt(_ROUNDING_VARIANCE) + 1
        return self.cohort * self.bounds.largest_entry + _NOISE_ROOM * self.protocol.noise_std(
            scale, self.cohort
        )

    @property
    def is_sampled(self) -> bool:
        return self.release.sampling_rate < 1 or self.release.steps > 1

    @property
    def key(self) -> str:
        return f"{self.task}-{self.index}"

    @property
    def label(self) -> str:
        return f"round {self.index + 1}: {self.release.name}"

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.model_dump_json().encode()).digest()

    @property
    def unbound_digest(self) -> bytes:
        """What version 0.1.0 stored its answers under. Nothing is opened or verified with it."""
        newer = {"protocol": {"federation", "period_days", "period"}}
        return hashlib.sha256(self.model_dump_json(exclude=newer).encode()).digest()

    def context(self, client: int) -> bytes:
        """What ties a report to this federation, round and client."""
        return b"veilrec report" + self.digest + client.to_bytes(8, "big")

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.shape, self.limit, self.compact and not self.shape.square)

    @cached_property
    def sharing(self) -> Any:
        """A `Sharing` or a `ProductSharing`. Each reads only its own kind of share."""
        shape, bounds, helpers = self.shape, self.bounds, len(self.protocol.helper_keys)
        if not self.protocol.verify:
            return Sharing(Unchecked(shape.size), helpers)
        (rows, columns), right = shape.terms[0], bounds.right_norm
        if shape.square:
            square = Square(rows, shape.blocks, bounds.norm, bounds.block_norm)
            return ProductSharing(square, helpers) if self.compact else Sharing(square, helpers)
        if self.compact:
            limits = bounds.norm // right, bounds.block_norm and bounds.block_norm // right
            return ProductSharing(Outer(rows, shape.blocks, *limits, columns, right, shape.size), helpers)
        return Sharing(
            Bounded(shape.folds, shape.size // shape.folds, bounds.norm, bounds.block_norm), helpers
        )

    @cached_property
    def ckks(self) -> Ckks:
        return Ckks(self.shape.size, math.ceil(self.limit * self.reach), self.cohort)

    @property
    def charge(self) -> Charge:
        leak = self.sharing.leak if self.protocol.aggregation == "shares" else 0.0
        return Charge(release=self.release, leak=leak, period=self.protocol.period)

    def aggregator_noise(self, randomness: Randomness, draws: int = 1) -> np.ndarray:
        """What an aggregator adds to its sum: nothing, if the clients have added the noise."""
        if self.protocol.noise_at != "aggregators":
            return np.zeros(self.shape.size, np.int64)
        return self.noise(randomness.child("noise", self.key), draws)

    def noise(self, randomness: Randomness, draws: int = 1) -> np.ndarray:
        """One party's noise for the flat vector, or that of `draws` parties together."""
        scale = self.release.noise_multiplier * self.limit
        total = np.zeros(self.shape.size, np.int64)
        if scale == 0:
            return total
        if self.release.mechanism == "gaussian":
            sigma = math.ceil(math.sqrt(draws * (scale**2 + _ROUNDING_VARIANCE)))
            return discrete_gaussian(sigma, len(total), randomness)
        for _ in range(draws):
            total += discrete_laplace(math.ceil(scale), len(total), randomness)
        return total


def new_task(randomness: Randomness) -> str:
    """A name for one job's rounds that no ledger has seen."""
    return randomness.child("task").key()[:8].hex()


@lru_cache(maxsize=4)
def read_round(text: str) -> Round:
    """Cached, so that a process sets up a round's sharing or encryption once."""
    try:
        return Round.model_validate_json(text)
    except ValidationError as error:
        raise RefusedError(f"the round is malformed: {error.errors()[0]['msg']}") from error
