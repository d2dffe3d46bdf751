"""A helper: the aggregator whose honesty keeps the guarantee when the server is dishonest.

For each report that passes, it gives the server a voucher: the sealed seed under a MAC that only it can
make. The server hands the vouchers back to ask for the sum, so a helper that restarts has lost nothing.
"""

import hmac
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from veilrec.aggregators.base import MAC_BYTES, Aggregator, ByClient, Verdicts, voucher_for
from veilrec.crypto import sealing
from veilrec.crypto.randomness import Randomness
from veilrec.crypto.shares import Share, plus
from veilrec.errors import ReportError
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.rounds import ProtocolTerms, Round
from veilrec.protocol.federation import FEDERATION
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.reports import Enrolment, check_envelope, envelope_context


def challenge_key(verify_key: bytes, round_: Round, client: int) -> bytes:
    """Fixed by the context that a seed is sealed to: answers to two challenges would reveal the report."""
    return hmac.digest(verify_key, round_.context(client), "sha256")


@dataclass(frozen=True)
class HelperKeys:
    index: int
    sealing_key: bytes = field(repr=False)
    verify_key: bytes = field(repr=False)
    """Shared by the aggregators, and hidden from clients."""

    def share(self, round_: Round, client: int, sealed: bytes) -> Share:
        context = envelope_context(round_, client, self.index)
        return round_.sharing.from_seed(sealing.unseal(self.sealing_key, sealed, context))

    def voucher(self, round_: Round, client: int, sealed: bytes) -> bytes:
        return voucher_for(self.sealing_key, round_, client, sealed)


class ShareVerifier:
    """Checks one round's reports. It sums each share that it opens, so that a seed is expanded only once."""

    def __init__(self, round_: Round, keys: HelperKeys) -> None:
        self.round, self._keys = round_, keys
        self._summed: dict[int, bytes] = {}
        self._total: np.ndarray | int = 0
        self._last_answers: dict[tuple[int, bytes], bytes] = {}

    def verify(
        self, round_: Round, envelopes: ByClient, answers: ByClient, enrolment: Enrolment | None = None
    ) -> Verdicts:
        verdicts, helpers = Verdicts({}, {}), len(round_.protocol.helper_keys)
        known, self._last_answers = self._last_answers, {}
        for client, envelope in envelopes.items():
            with suppress(ReportError):
                context = envelope_context(round_, client, self._keys.index)
                sealed = check_envelope(envelope, context, client, enrolment)
                own = known[client, sealed] if (client, sealed) in known else self._answer(client, sealed)
                verdicts.answers[client], joined = own, answers.get(client, b"")
                if len(joined) < helpers * len(own):
                    self._last_answers[client, sealed] = own
                elif round_.sharing.accepts([own, *split(joined, helpers)]):
                    verdicts.vouchers[client] = self._keys.voucher(round_, client, sealed)
        return verdicts

    def merge(self, other: Self) -> None:
        if self._summed.keys().isdisjoint(other._summed):
            self._summed |= other._summed
            self._total += other._total

    def total(self, seeds: ByClient) -> np.ndarray:
        """The sum of exactly these clients' shares, whichever have been opened."""
        unopened = self._sum(seeds.items() - self._summed.items())
        unwanted = self._sum(self._summed.items() - seeds.items())
        return self.round.sharing.flat(self._total + unopened - unwanted)

    def _sum(self, seeds: set[tuple[int, bytes]]) -> np.ndarray | int:
        total: np.ndarray | int = 0
        for client, sealed in seeds:
            total = plus(total, self._keys.share(self.round, client, sealed).payload)
        return total

    def _answer(self, client: int, sealed: bytes) -> bytes:
        share = self._keys.share(self.round, client, sealed)
        if client not in self._summed:
            self._total = plus(self._total, share.payload)
            self._summed[client] = sealed
        return self.round.sharing.answer(share, challenge_key(self._keys.verify_key, self.round, client))


def split(joined: bytes, parts: int) -> list[bytes]:
    return [joined[len(joined) * part // parts : len(joined) * (part + 1) // parts] for part in range(parts)]


class Helper(Aggregator):
    def __init__(
        self,
        keys: HelperKeys,
        protocol: ProtocolTerms,
        ledger: Ledger,
        randomness: Randomness,
        folder: PartyFolder | None = None,
    ) -> None:
        super().__init__(protocol, ledger, randomness, folder)
        self._keys = keys
        self._verifier: ShareVerifier | None = None

    @classmethod
    def of(cls, folder: PartyFolder) -> Self:
        federation, secret = folder.federation, folder.keys.sealing
        index = federation.aggregators.index(folder.card)
        keys = HelperKeys(index, secret, federation.verify_key(folder.path / FEDERATION, index, secret))
        return cls(keys, federation.protocol, folder.ledger, Randomness.secure(), folder)

    def verify(self, round_: Round, envelopes: ByClient, answers: ByClient) -> Verdicts:
        return self.verifier(round_).verify(round_, envelopes, answers, self.enrolment)

    def release(self, round_: Round, vouchers: ByClient) -> np.ndarray:
        """The helper's share of the sum, with the full noise."""
        verifier, seeds = self.verifier(round_), {c: own[MAC_BYTES:] for c, own in vouchers.items()}
        # A stored answer needs no vouchers, and those of version 0.1.0 no longer verify.
        if self.journal.get(round_.key) is None and not all(
            hmac.compare_digest(vouchers[client], self._keys.voucher(round_, client, sealed))
            for client, sealed in seeds.items()
        ):
            raise ReportError("a report has not been verified for this round")
        return self._release_once(
            round_, seeds, lambda noise: round_.sharing.reduce(verifier.total(seeds) + noise)
        )

    def delegate(self, round_: Round) -> ShareVerifier:
        """It can verify in another process, and is then merged into `verifier`."""
        self._admit(round_)
        return ShareVerifier(round_, self._keys)

    def verifier(self, round_: Round) -> ShareVerifier:
        self._admit(round_)
        if self._verifier is None or self._verifier.round.digest != round_.digest:
            self._verifier = self.delegate(round_)
        return self._verifier
