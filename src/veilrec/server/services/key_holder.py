"""The key holder as a service."""

import numpy as np

from veilrec.federation.home import Home
from veilrec.privacy.journal import as_array
from veilrec.privacy.rounds import Round
from veilrec.server.key_holder import KeyHolder
from veilrec.server.services.rpc import Fields
from veilrec.server.services.service import Service


class KeyHolderService(Service):
    calls = ("check", "round_key", "check_token", "release")

    def __init__(self, home: Home) -> None:
        super().__init__(home)
        self._holder = KeyHolder(home.keys.signing, self.party)

    def round_key(self, round_: Round) -> Fields:
        self.admit(round_)
        return {"key": as_array(self._holder.round_key(round_))}

    def check_token(self, round_: Round, client: int, token: np.ndarray) -> Fields:
        self.admit(round_)
        self._holder.check_token(round_, client, token.tobytes())
        return {}

    def release(self, round_: Round, tokens: dict[str, str], ciphertext: np.ndarray) -> Fields:
        self.check(round_)
        self.admit(round_)
        cohort = {int(client): bytes.fromhex(token) for client, token in tokens.items()}
        return self.released(round_, len(cohort), self._holder.release(round_, cohort, ciphertext.tobytes()))
