"""The only party that can decrypt under `ckks`. It never sees a single client's ciphertext."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from veilrec.errors import RefusedError
from veilrec.privacy.journal import as_array
from veilrec.privacy.reports import check_envelope, envelope_context, sign_round_key
from veilrec.privacy.rounds import Round
from veilrec.server.party import Party

_KEYS = "round-keys"


@dataclass
class KeyHolder:
    signing_key: bytes = field(repr=False)
    party: Party

    def round_key(self, round_: Round) -> bytes:
        """A fresh public key, signed for this round alone.

        The pair is kept until the round is released: devices resend the same ciphertexts after a restart.
        """
        self.party.check(round_)
        keys = self._keys_of(round_)
        if keys is None:
            secret, public = map(as_array, round_.ckks.new_keys())
            keys = {"round": round_.digest.hex(), "secret": secret, "public": public}
            self.party.journal.put(_KEYS, keys)
        return sign_round_key(keys["public"].tobytes(), round_, self.signing_key)

    def check_token(self, round_: Round, client: int, token: bytes) -> None:
        check_envelope(token, envelope_context(round_, client, 0), client, self.party.enrolment)

    def release(self, round_: Round, tokens: Mapping[int, bytes], ciphertext: bytes) -> np.ndarray:
        """Decrypt once, round and add the noise. A raw decryption would leak the secret key."""

        def decrypt() -> np.ndarray:
            for client, token in tokens.items():
                self.check_token(round_, client, token)
            if (keys := self._keys_of(round_)) is None:
                raise RefusedError(f"the key of round {round_.index} is gone")
            return round_.ckks.decrypt(keys["secret"].tobytes(), ciphertext)

        total = self.party.release(round_, tokens, decrypt)
        if self._keys_of(round_):
            self.party.journal.discard(_KEYS)
        return total

    def _keys_of(self, round_: Round) -> dict[str, Any] | None:
        keys = self.party.journal.get(_KEYS)
        return keys if keys and keys["round"] == round_.digest.hex() else None
