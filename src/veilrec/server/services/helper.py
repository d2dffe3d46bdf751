"""A helper as a service. Until it releases a round it holds nothing, so a crash mid-round loses nothing.

For each report that passes, it gives the server a voucher: the sealed seed under a MAC that only it can
make. The server hands the vouchers back to ask for the sum.
"""

import functools
import hmac

import numpy as np

from veilrec.errors import ReportError
from veilrec.federation.enrolment import ClientId
from veilrec.federation.home import Home
from veilrec.federation.terms import FEDERATION
from veilrec.privacy.reports import check_envelope, envelope_context
from veilrec.privacy.rounds import Round
from veilrec.server.helper import HelperKeys, challenge_key
from veilrec.server.services.frames import ByClient, Bytes, Method
from veilrec.server.services.service import Service

_MAC_BYTES = 32


class HelperService(Service):
    def __init__(self, home: Home) -> None:
        super().__init__(home)
        federation, secret = home.federation, home.keys.sealing
        index = federation.aggregators.index(home.card)
        verify_key = federation.verify_key(home.path / FEDERATION, index, secret)
        self._keys = HelperKeys(index, secret, verify_key)
        self._voucher_key = hmac.digest(secret, b"veilrec voucher", "sha256")
        self._answer = functools.lru_cache(maxsize=1)(self._compute_answer)

    def methods(self) -> dict[str, Method]:
        return {call.__name__: call for call in (self.check, self.examine, self.vouch, self.release)}

    def examine(self, round_: Round, client: ClientId, envelope: Bytes) -> bytes:
        """The challenge follows from the round, the client and a pinned key, so it is always the same."""
        return self._answer(round_, client, self._sealed(round_, client, envelope))

    def vouch(self, round_: Round, client: ClientId, envelope: Bytes, answers: list[Bytes]) -> bytes:
        sealed = self._sealed(round_, client, envelope)
        answer = self._answer(round_, client, sealed)
        if not round_.sharing.accepts([answer, *answers]):
            raise ReportError("the report is outside its bound")
        return self._mac(round_, client, sealed) + sealed

    def release(self, round_: Round, vouchers: ByClient) -> bytes:
        self.check(round_)
        if (answer := self.party.answer(round_, vouchers)) is not None:
            return self.released(round_, len(vouchers), answer)
        seeds = {}
        for client, voucher in vouchers.items():
            seeds[client] = sealed = voucher[_MAC_BYTES:]
            if not hmac.compare_digest(voucher[:_MAC_BYTES], self._mac(round_, client, sealed)):
                raise ReportError("a report has not been verified for this round")

        def total() -> np.ndarray:
            payloads = np.zeros(round_.shape.size, np.int64)
            for client, sealed in seeds.items():
                payloads += self._keys.share(round_, client, sealed).payload
            return payloads

        return self.released(round_, len(seeds), self.party.release(round_, seeds, total))

    def _sealed(self, round_: Round, client: int, envelope: bytes) -> bytes:
        self.admit(round_)
        context = envelope_context(round_, client, self._keys.index)
        return check_envelope(envelope, context, client, self.party.enrolment)

    def _compute_answer(self, round_: Round, client: int, sealed: bytes) -> bytes:
        key = challenge_key(self._keys.verify_key, round_, client)
        return round_.sharing.answer(self._keys.share(round_, client, sealed), key)

    def _mac(self, round_: Round, client: int, sealed: bytes) -> bytes:
        return hmac.digest(self._voucher_key, round_.context(client) + sealed, "sha256")
