"""Settings of the audit and of the feedback loop."""

from pydantic import Field

from veilrec.client.options import ListOptions
from veilrec.data.options import DataOptions
from veilrec.evaluation.options import LimitOptions
from veilrec.simulations.settings import Settings


class ComparisonOptions(LimitOptions, ListOptions):
    """Items compared"""

    provider: str | None = Field(
        default=None, description="Item attribute whose groups' exposure is measured. Default: provider."
    )


class AuditSettings(ComparisonOptions, DataOptions):
    """Audit"""

    trait: str | None = Field(
        default=None, description="Item attribute in which the sock puppets differ. Default: genres."
    )
    epsilon: float | None = Field(
        default=None, ge=0.001, le=100, description="Audit privately, and add this to the run's budget."
    )
    seed: int | None = Field(default=None, ge=0, description="Make the noise repeatable, and so not private.")
    workers: int | None = Field(default=None, ge=1, le=256, description="Processes that host the clients.")


class FeedbackSettings(Settings, ComparisonOptions):
    """Feedback loop"""

    cycles: int = Field(default=5, ge=1, le=100, description="Trainings. Each one spends --epsilon again.")
