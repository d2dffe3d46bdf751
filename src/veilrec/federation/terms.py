"""The federation file: everything public that the parties agree on once, and then hold each other to."""

from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from veilrec.data.dataset import Catalogue
from veilrec.errors import BudgetError, RefusedError
from veilrec.federation.documents import Document
from veilrec.federation.keys import Card
from veilrec.privacy.accounting import Budget, epsilon_of
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.reports import report_bytes
from veilrec.privacy.rounds import Protocol, Round

FEDERATION = "federation.json"
VERIFY_KEY_LABEL = b"veilrec verify key"

# Room in a message for its framing, and for a round's public key.
_FRAMING_BYTES = 1 << 20


class Federation(Document):
    protocol: Protocol
    training: dict[str, Any]
    """The settings of the model and its trainer."""
    run_epsilon: Annotated[float, Field(gt=0)]
    total_epsilon: Annotated[float, Field(gt=0)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    max_message_bytes: int
    server: Card
    aggregators: tuple[Card, ...]
    """The helpers, or the key holder."""
    verify_keys: tuple[bytes, ...]
    """The key of the proofs' challenges, sealed to each helper. Devices must not learn it."""
    items: tuple[str, ...]
    item_attributes: dict[str, tuple[str, ...]]

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.items, self.item_attributes)

    @property
    def budget(self) -> Budget:
        """For all runs and audits together."""
        return Budget(self.total_epsilon, self.delta)

    def check_size(self, what: str, size: int) -> None:
        if size + _FRAMING_BYTES > self.max_message_bytes:
            raise RefusedError(f"{what} of {size:,} bytes is past the federation's --max-message-mb")

    def admit(self, round_: Round, ledger: Ledger) -> None:
        """Refuse a round outside these terms, or one that `ledger` cannot pay for. Nothing is charged."""
        if round_.protocol != self.protocol:
            raise RefusedError("the round's protocol or keys are not the ones agreed")
        self.check_size("a report", report_bytes(round_))
        trial = Ledger(ledger.budget)
        trial.charges = ledger.charges
        trial.charge(round_.key, round_.charge)
        run = [charge.release for key, charge in trial.charges.items() if key.startswith(f"{round_.task}-")]
        if not epsilon_of(run, self.budget.noise_delta) <= self.run_epsilon:
            raise BudgetError(
                f"{round_.label} has too little noise for a run's epsilon of {self.run_epsilon:g}"
            )
