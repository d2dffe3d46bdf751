"""The only party that can decrypt under `ckks`. It never sees a single client's ciphertext."""

import hmac
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from veilrec.aggregators.base import MAC_BYTES, Aggregator, ByClient, Verdicts, voucher_for
from veilrec.crypto import ckks, sealing
from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError, ReportError, require_extra
from veilrec.privacy.journal import as_array
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.rounds import ProtocolTerms, Round
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.reports import Enrolment, check_envelope, envelope_context, sign_round_key

_KEYS = "round-keys"


@dataclass(frozen=True)
class EnvelopeVerifier:
    """An envelope holds the seed of its report's mask. This cannot decrypt.

    A voucher is the sealed seed under a MAC, so a report that was counted outlasts its client's revocation.
    """

    sealing_key: bytes = field(repr=False)
    enrolment: Enrolment | None

    def seed(self, round_: Round, client: int, voucher: bytes) -> bytes:
        sealed = voucher[MAC_BYTES:]
        if not hmac.compare_digest(voucher, voucher_for(self.sealing_key, round_, client, sealed)):
            raise ReportError("a report has not been verified for this round")
        return sealing.unseal(self.sealing_key, sealed, envelope_context(round_, client, 0))

    def verify(self, round_: Round, envelopes: ByClient, answers: ByClient) -> Verdicts:
        verdicts = Verdicts({}, {})
        for client, envelope in envelopes.items():
            with suppress(ReportError):
                sealed = check_envelope(envelope, envelope_context(round_, client, 0), client, self.enrolment)
                voucher = voucher_for(self.sealing_key, round_, client, sealed)
                self.seed(round_, client, voucher)
                verdicts.vouchers[client] = voucher
        return verdicts


class KeyHolder(Aggregator):
    def __init__(
        self,
        signing_key: bytes,
        protocol: ProtocolTerms,
        ledger: Ledger,
        randomness: Randomness,
        folder: PartyFolder | None = None,
    ) -> None:
        super().__init__(protocol, ledger, randomness, folder)
        self._signing_key = signing_key

    @classmethod
    def of(cls, folder: PartyFolder) -> Self:
        require_extra("ckks", "a key holder")
        protocol = folder.federation.protocol
        return cls(folder.keys.signing, protocol, folder.ledger, Randomness.secure(), folder)

    def round_key(self, round_: Round) -> bytes:
        """Fresh public keys, signed for this round alone.

        They are kept until the round is released: devices resend the same reports after a restart.
        """
        self._admit(round_)
        deviation = round_.release.noise_multiplier * round_.limit
        if round_.protocol.noise_at == "aggregators" and deviation > ckks.LARGEST_NOISE:
            raise RefusedError("this much noise could overflow a ckks sum; use a larger epsilon, or shares")
        if not self._stored(round_):
            (sealing_key, sealing_public), (secret, public) = sealing.new_key_pair(), round_.ckks.new_keys()
            keys = {"sealing": sealing_key, "secret": secret, "public": sealing_public + public}
            stored: dict[str, Any] = {name: as_array(key) for name, key in keys.items()}
            self.journal.put(_KEYS, stored | {"round": round_.digest.hex()})
        return sign_round_key(self._key(round_, "public"), round_, self._signing_key)

    def delegate(self, round_: Round) -> EnvelopeVerifier:
        self._admit(round_)
        return EnvelopeVerifier(self._key(round_, "sealing"), self.enrolment)

    def verify(self, round_: Round, envelopes: ByClient, answers: ByClient) -> Verdicts:
        return self.delegate(round_).verify(round_, envelopes, answers)

    def release(self, round_: Round, vouchers: ByClient, ciphertext: bytes) -> np.ndarray:
        """Remove the clients' masks, add the noise and decrypt, once."""

        def decrypt(noise: np.ndarray) -> np.ndarray:
            verifier = self.delegate(round_)
            seeds = [verifier.seed(round_, client, voucher) for client, voucher in vouchers.items()]
            return round_.ckks.decrypt(self._key(round_, "secret"), ciphertext, seeds, noise)

        total = self._release_once(round_, vouchers, decrypt)
        keys = self.journal.get(_KEYS)
        if keys and keys["round"] in (round_.digest.hex(), round_.unbound_digest.hex()):
            self.journal.discard(_KEYS)
        return total

    def _key(self, round_: Round, name: str) -> bytes:
        if (keys := self._stored(round_)) is None:
            raise RefusedError(f"the keys of round {round_.index} are gone")
        return keys[name].tobytes()

    def _stored(self, round_: Round) -> dict[str, Any] | None:
        keys = self.journal.get(_KEYS)
        return keys if keys and keys["round"] == round_.digest.hex() else None
