"""The key holder as a service."""

from veilrec.federation.enrolment import ClientId
from veilrec.federation.home import Home
from veilrec.privacy.rounds import Round
from veilrec.server.key_holder import KeyHolder
from veilrec.server.services.frames import ByClient, Bytes, Method
from veilrec.server.services.service import Service


class KeyHolderService(Service):
    def __init__(self, home: Home) -> None:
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
