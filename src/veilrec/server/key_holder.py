"""The only party that can decrypt under `ckks`. It never sees a single client's ciphertext."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from veilrec.errors import RefusedError
from veilrec.privacy.reports import check_envelope, envelope_context, sign_round_key
from veilrec.privacy.rounds import Round
from veilrec.server.party import Party


@dataclass
class KeyHolder:
    signing_key: bytes = field(repr=False)
    party: Party
    _keys: dict[bytes, tuple[bytes, bytes]] = field(default_factory=dict, repr=False)

    def round_key(self, round_: Round) -> bytes:
        """A fresh public key, signed for this round alone."""
        self.party.check(round_)
        if round_.digest not in self._keys:
            self._keys = {round_.digest: round_.ckks.new_keys()}
        return sign_round_key(self._keys[round_.digest][1], round_, self.signing_key)

    def release(self, round_: Round, tokens: Mapping[int, bytes], ciphertext: bytes) -> np.ndarray:
        """Decrypt once, round and add the noise. A raw decryption would leak the secret key."""
        for client, token in tokens.items():
            check_envelope(token, envelope_context(round_, client, 0), client, self.party.enrolment)

        def decrypt() -> np.ndarray:
            if round_.digest not in self._keys:
                raise RefusedError(f"the key of round {round_.index} is gone")
            secret, _ = self._keys.pop(round_.digest)
            return round_.ckks.decrypt(secret, ciphertext)

        return self.party.release(round_, tokens, decrypt)
