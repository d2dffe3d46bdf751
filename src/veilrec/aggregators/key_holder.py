"""The only party that can decrypt under `ckks`. It never sees a single client's ciphertext."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from veilrec.aggregators.frames import ByClient, Bytes, Method
from veilrec.aggregators.party import Party, Service
from veilrec.crypto import ckks, sealing
from veilrec.errors import RefusedError
from veilrec.privacy.journal import as_array
from veilrec.privacy.rounds import Round
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.keys import ClientId
from veilrec.protocol.reports import Enrolment, check_envelope, envelope_context, sign_round_key

_KEYS = "round-keys"


@dataclass
class KeyHolder:
    """A client's token is its envelope: the seed of its report's mask, sealed and signed."""

    signing_key: bytes = field(repr=False)
    party: Party

    def round_key(self, round_: Round) -> bytes:
        """Fresh public keys, signed for this round alone.

        They are kept until the round is released: devices resend the same reports after a restart.
        """
        self.party.check(round_)
        deviation = round_.release.noise_multiplier * round_.limit
        if round_.protocol.noise_at == "aggregators" and deviation > ckks.LARGEST_NOISE:
            raise RefusedError("this much noise could overflow a ckks sum; use a larger epsilon, or shares")
        if not self._stored(round_):
            (sealing_key, sealing_public), (secret, public) = sealing.new_key_pair(), round_.ckks.new_keys()
            keys = {"sealing": sealing_key, "secret": secret, "public": sealing_public + public}
            stored: dict[str, Any] = {name: as_array(key) for name, key in keys.items()}
            self.party.journal.put(_KEYS, stored | {"round": round_.digest.hex()})
        return sign_round_key(self._key(round_, "public"), round_, self.signing_key)

    def token_reader(self, round_: Round) -> Callable[[int, bytes], bytes]:
        """From a client and its token to the seed, or to ReportError. It cannot decrypt."""
        return partial(_read_token, round_, self._key(round_, "sealing"), self.party.enrolment)

    def check_token(self, round_: Round, client: int, token: bytes) -> None:
        self.token_reader(round_)(client, token)

    def release(self, round_: Round, tokens: Mapping[int, bytes], ciphertext: bytes) -> np.ndarray:
        """Remove the clients' masks, add the noise and decrypt, once."""

        def decrypt(noise: np.ndarray) -> np.ndarray:
            seeds = list(map(self.token_reader(round_), tokens, tokens.values()))
            return round_.ckks.decrypt(self._key(round_, "secret"), ciphertext, seeds, noise)

        total = self.party.release_with_noise(round_, tokens, decrypt)
        keys = self.party.journal.get(_KEYS)
        if keys and keys["round"] in (round_.digest.hex(), round_.unbound_digest.hex()):
            self.party.journal.discard(_KEYS)
        return total

    def _key(self, round_: Round, name: str) -> bytes:
        if (keys := self._stored(round_)) is None:
            raise RefusedError(f"the keys of round {round_.index} are gone")
        return keys[name].tobytes()

    def _stored(self, round_: Round) -> dict[str, Any] | None:
        keys = self.party.journal.get(_KEYS)
        return keys if keys and keys["round"] == round_.digest.hex() else None


def _read_token(round_: Round, key: bytes, enrolment: Enrolment | None, client: int, token: bytes) -> bytes:
    context = envelope_context(round_, client, 0)
    return sealing.unseal(key, check_envelope(token, context, client, enrolment), context)


class KeyHolderService(Service):
    def __init__(self, home: PartyFolder) -> None:
        super().__init__(home)
        self._holder = KeyHolder(home.keys.signing, self.party)

    def methods(self) -> dict[str, Method]:
        return {call.__name__: call for call in (self.check, self.round_key, self.check_token, self.release)}

    def round_key(self, round_: Round) -> bytes:
        self.admit(round_)
        return self._holder.round_key(round_)

    def check_token(self, round_: Round, client: ClientId, token: Bytes) -> bytes:
        self.admit(round_)
        self._holder.check_token(round_, client, token)
        return b""

    def release(self, round_: Round, tokens: ByClient, ciphertext: Bytes) -> bytes:
        self.check(round_)
        self.admit(round_)
        return self.released(round_, len(tokens), self._holder.release(round_, tokens, ciphertext))
