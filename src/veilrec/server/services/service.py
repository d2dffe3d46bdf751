"""What the helper's and the key holder's services share."""

import hashlib
from abc import ABC, abstractmethod

import numpy as np

from veilrec.crypto.randomness import Randomness
from veilrec.federation.home import Home
from veilrec.privacy.ledger import json_number
from veilrec.privacy.rounds import Round
from veilrec.server.party import Party
from veilrec.server.services.frames import Method


def digest(total: np.ndarray) -> str:
    """Lets a log show that a round has had one answer only."""
    return hashlib.sha256(total.tobytes()).hexdigest()


class Service(ABC):
    def __init__(self, home: Home) -> None:
        self._home = home
        self.party = Party(home.federation.protocol, home.ledger, Randomness.secure(), home.journal("rounds"))
        self._admitted: Round | None = None

    @abstractmethod
    def methods(self) -> dict[str, Method]:
        """Those that the server may call."""

    def check(self, round_: Round) -> bytes:
        """Lets the server learn of a refusal before any device has paid for the round."""
        self._home.federation.admit(round_, self._home.ledger)
        self._admitted = round_
        return b""

    def admit(self, round_: Round) -> None:
        """`check`, once for a run of calls about one round, and take up any change to the enrolment."""
        if round_ is not self._admitted:
            self.check(round_)
        self.party.enrolment = self._home.enrolment().signing_keys

    def released(self, round_: Round, reports: int, total: np.ndarray) -> bytes:
        spent = json_number(self._home.ledger.spent)
        fields = {"name": round_.release.name, "accepted": reports, "digest": digest(total), "epsilon": spent}
        self._home.log("released", round=round_.key, **fields)
        return total.astype("<i8").tobytes()
