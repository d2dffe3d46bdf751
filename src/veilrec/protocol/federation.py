"""A federation's terms: everything public that the parties agree on, and then hold each other to."""

import hashlib
import json
import math
import time
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, FiniteFloat, PositiveInt, model_validator

from veilrec.crypto import sealing
from veilrec.data.dataset import Catalogue
from veilrec.errors import BudgetError, RefusedError, ReportError, StorageError
from veilrec.privacy.accounting import Budget, epsilon_of
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.options import Aggregation
from veilrec.privacy.rounds import ProtocolTerms, Round
from veilrec.protocol.keys import Card, Document, Enrolled
from veilrec.protocol.options import LONGEST_JITTER, MAX_ITEMS, MAX_MESSAGE_MB
from veilrec.protocol.reports import report_bytes
from veilrec.storage import checksum, read_json, unpack_arrays

FRAMING_BYTES = 1 << 20
"""Room in a message for its framing, and for a round's public key."""
MAX_TEXT_BYTES = 1 << 18
"""Of JSON in one message. Parsed, it can take thirty times its length."""
NEWCOMER = 1 << 48
"""An id that no client has, and so one that has paid for nothing."""
MAX_ITEM_GROUPS = 64
"""Genres, or providers, in an audit."""


def unpack_untrusted(blob: bytes) -> dict[str, Any]:
    """`unpack_arrays`, within `MAX_TEXT_BYTES`. A safetensors blob starts with the length of its index."""
    index_bytes = int.from_bytes(blob[:8], "little")
    try:
        if index_bytes <= MAX_TEXT_BYTES:
            start, end = json.loads(blob[8 : 8 + index_bytes])["json"]["data_offsets"]
            if end - start <= MAX_TEXT_BYTES:
                return unpack_arrays(blob)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise RefusedError("the message is malformed") from error
    raise RefusedError(f"the message is malformed, or has over {MAX_TEXT_BYTES:,} bytes of text")


_DAY_SECONDS = 86_400
FEDERATION = "federation.json"
VERIFY_KEY_LABEL = b"veilrec verify key"


def verify_key_label(stored: dict[str, Any]) -> bytes:
    """The fingerprint covers the sealed verify keys, so they are sealed to all the rest of the file."""
    rest = {name: value for name, value in stored.items() if name != "verify_keys"}
    return VERIFY_KEY_LABEL + hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).digest()


def protocol_keys(aggregation: Aggregation, cards: Sequence[Card]) -> dict[str, Any]:
    """The protocol's keys, which are those on the aggregators' cards."""
    return {
        "helper_keys": tuple(card.sealing for card in cards if aggregation == "shares"),
        "key_holder": cards[0].signing if aggregation == "ckks" else b"",
    }


class Federation(Document):
    migrations = (lambda fields: fields | {"format_1": True},)

    format_1: bool = Field(default=False, exclude=True)
    """Its verify keys and its first enrolment name no federation. Its rounds do, like any other's."""
    protocol: ProtocolTerms
    training: dict[str, Any]
    """The settings of the model and its trainer, and under `plugin` the SHA-256 of its file, if any."""
    min_rating: FiniteFloat | None = None
    """How devices read a file of ratings."""
    run_epsilon: Annotated[float, Field(gt=0)]
    total_epsilon: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    max_message_bytes: Annotated[int, Field(gt=0, le=MAX_MESSAGE_MB << 20)]
    max_rounds: PositiveInt | None
    """For all runs and audits together. It bounds how often the server can time a device."""
    reply_jitter: Annotated[float, Field(gt=0, le=LONGEST_JITTER)]
    """A device delays each reply by a secret time of up to this many seconds."""
    server: Card
    aggregators: tuple[Card, ...]
    """The helpers, or the key holder."""
    verify_keys: tuple[bytes, ...]
    """The key of the proofs' challenges, sealed to each helper. Devices must not learn it."""
    items: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...], Field(min_length=2, max_length=MAX_ITEMS)
    ]
    item_attributes: dict[str, tuple[str, ...]]
    started: FiniteFloat = 0.0
    """When the first period began, in seconds since 1970."""

    # What the file's digest and the updates since give. No file can claim these.
    fingerprint: str = Field(default="", exclude=True)
    version: int = Field(default=0, exclude=True)
    retired: tuple[int, ...] = Field(default=(), exclude=True)
    """Positions of items that no list shows any more."""
    former: tuple[Card, ...] = Field(default=(), exclude=True)
    """Before each change of keys: the server's card, and then its aggregators'."""
    keyed_at: str = Field(default="", exclude=True)
    """The head that the last change of keys followed."""
    unsigned: tuple[int, ...] = Field(default=(), exclude=True)
    """Versions that a lost party could not sign."""

    @classmethod
    def read(cls, path: Path) -> Self:
        terms, fingerprint = super().read(path), checksum(path)
        derived = ("version", "retired", "former", "keyed_at", "unsigned")
        protocol = terms.protocol.model_copy(update={"federation": fingerprint, "period": None})
        fields = {name: cls.model_fields[name].default for name in derived}
        return terms.model_copy(update=fields | {"protocol": protocol, "fingerprint": fingerprint})

    def verify_key(self, path: Path, helper: int, sealing_key: bytes) -> bytes:
        """Open one helper's copy. `path` is the federation file."""
        label = VERIFY_KEY_LABEL + self.keyed_at.encode()
        if not (self.keyed_at or self.format_1):
            label = verify_key_label(read_json(path, self.migrations))
        try:
            return sealing.unseal(sealing_key, self.verify_keys[helper], label)
        except ReportError as error:
            raise StorageError(f"{path} has a verify key that was made for other terms") from error

    def enrolment(self, path: Path) -> Enrolled:
        enrolled = Enrolled.read(path)
        if enrolled.federation != self.fingerprint and not (self.format_1 and enrolled.federation is None):
            raise StorageError(f"{path} is another federation's; copy it from the folder that init made")
        return enrolled

    @property
    def head(self) -> str:
        """The digest of the newest update, or else the fingerprint. Every round and report names it."""
        return self.protocol.federation

    @property
    def parties(self) -> tuple[Card, ...]:
        return self.server, *self.aggregators

    def period_of(self, seconds: float) -> int:
        """All that came before the federation belongs to its first period. A lifetime is one period."""
        days = self.protocol.period_days
        return max(0, int((seconds - self.started) // (days * _DAY_SECONDS))) if days else 0

    def protocol_at(self, seconds: float) -> ProtocolTerms:
        """For a job that starts then. It learns from the last whole period, or the first while that lasts."""
        period = max(0, self.period_of(seconds) - 1) if self.protocol.period_days else None
        return self.protocol.model_copy(update={"period": period})

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        """A helper vouches for a file that lists its card, so the card must be what protects the reports."""
        protocol, cards = self.protocol, len(self.aggregators)
        if cards != {"shares": max(1, cards), "ckks": 1, "plain": 0}[protocol.aggregation]:
            raise ValueError(f"{protocol.aggregation} cannot have {cards} aggregators beside the server")
        # It would check a proposal for one place, and its signature would count for both.
        if len(set(self.parties)) <= cards:
            raise ValueError("one party has two places")
        if protocol != protocol.model_copy(update=protocol_keys(protocol.aggregation, self.aggregators)):
            raise ValueError("the protocol's keys are not those on the aggregators' cards")
        if protocol.noise_at == ("device" if protocol.silos else "silo") or (
            protocol.mechanism == "laplace" and protocol.noise_at != "device"
        ):
            raise ValueError("the protocol's noise does not fit its clients' bounds")
        # A silo's or a noised report is over one user's bound, and its proof would reveal by how much.
        if protocol.verify and (protocol.silos or protocol.noise_at != "aggregators"):
            raise ValueError("the protocol's proofs cannot cover silos or noised reports")
        if len(self.verify_keys) != len(protocol.helper_keys):
            raise ValueError("each helper needs a verify key")
        return self

    @model_validator(mode="after")
    def _check_training_and_catalogue(self) -> Self:
        if self.training.get("device", "cpu") != "cpu":
            raise ValueError("devices train on their CPUs")
        if len(set(self.items)) < len(self.items):
            raise ValueError("it lists an item twice")
        if max(self.retired, default=0) >= len(self.items):
            raise ValueError("it retires an item that it does not list")
        if any(len(column) != len(self.items) for column in self.item_attributes.values()):
            raise ValueError("an item attribute does not have one value for each item")
        return self

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.items, self.item_attributes)

    @property
    def budget(self) -> Budget:
        """For all runs and audits together, or all those of one period."""
        return Budget(self.total_epsilon, self.delta)

    def check_size(self, what: str, size: int) -> None:
        if size + FRAMING_BYTES > self.max_message_bytes:
            raise RefusedError(f"{what} of {size:,} bytes is past the federation's --max-message-mb")

    def admit(self, round_: Round, ledger: Ledger, clients: Collection[int] | None = None) -> None:
        """Refuse a round outside these terms, or one that `ledger` cannot pay for. Nothing is charged.

        A device pays for itself. An aggregator names the `clients` who would pay.
        """
        if not self.protocol.agrees(round_.protocol):
            raise RefusedError("the round's federation, version, protocol or keys are not the ones agreed")
        period = round_.protocol.period
        if (period is None) != (self.protocol.period_days is None) or (period or 0) > self.period_of(
            time.time()
        ):
            raise RefusedError("the round is for no period that has begun")
        self.check_size("a report", report_bytes(round_))
        paid = {key for key, charge in ledger.charges.items() if charge.period == period}
        if clients is None and self.max_rounds and len(paid | {round_.key}) > self.max_rounds:
            raise BudgetError(f"the federation's {self.max_rounds:,} rounds are used up")
        if not self._is_accountable(round_):
            raise BudgetError(self._too_little_noise(round_))
        trial = Ledger(ledger.budget)
        trial.charges, trial.forfeited = ledger.charges, ledger.forfeited
        trial.charge(round_.key, round_.charge if clients is None else round_.charge.by(clients))
        trial.charges = {key: own for key, own in trial.charges.items() if key.startswith(f"{round_.task}-")}
        if (
            math.isfinite(self.run_epsilon)
            and not epsilon_of(trial.releases, self.budget.noise_delta) <= self.run_epsilon
        ):
            raise BudgetError(self._too_little_noise(round_))

    def _is_accountable(self, round_: Round) -> bool:
        """Many steps or tiny noise would stall the accountant, so they are turned down without it."""
        release, rate = round_.release, round_.release.sampling_rate
        pinned = self.training.get("sampling_rate"), self.training.get("local_steps")
        if round_.is_sampled and (rate, release.steps) != pinned:
            raise RefusedError("the round's sampling rate or steps are not the ones agreed")
        # Sampling gains no more than this for one step, so no round that fits has half as little noise.
        unsampled = Budget(self.run_epsilon - math.log(rate), min(self.delta / rate, 0.9))
        return release.noise_multiplier >= unsampled.noise_multiplier(1, release.mechanism) / 2

    def _too_little_noise(self, round_: Round) -> str:
        return f"{round_.label} has too little noise for a run's epsilon of {self.run_epsilon:g}"
