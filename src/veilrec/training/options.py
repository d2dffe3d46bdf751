"""Everything that decides how a federation trains, whether it is simulated, planned or deployed."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from veilrec.data.limits import MAX_ITEMS, MAX_USERS
from veilrec.evaluation.options import LimitOptions
from veilrec.models.options import ModelOptions
from veilrec.privacy.options import PrivacyOptions

Defence = Literal["default", "none", "krum", "multi-krum", "median", "trimmed-mean", "detector"]


class DefenceOptions(BaseModel):
    """Poisoning defence"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    defense: Defence = Field(
        default="default",
        description="default verifies bounds and checks each sum; the others add to it under plain.",
    )
    tolerated: float = Field(
        default=0.1,
        gt=0,
        lt=0.5,
        description="Share of clients that Krum and the trimmed mean assume dishonest.",
    )

    @property
    def sees_updates(self) -> bool:
        return self.defense not in ("default", "none")


class MitigationOptions(LimitOptions):
    """Mitigations in training"""

    rebalance: bool = Field(
        default=False, description="Weight larger groups of --group down to the smallest."
    )
    gate_share: float = Field(
        default=0.1, gt=0, le=0.9, description="Share of the budget that checks --max-cvar and --max-recgap."
    )


class TrainingSettings(PrivacyOptions, ModelOptions, DefenceOptions, MitigationOptions):
    @model_validator(mode="after")
    def _check_noise(self) -> Self:
        if self.mechanism == "laplace" and self.noise_at != "device":
            raise ValueError("laplace noise is for local privacy only, so it needs --noise-at device")
        if self.helpers != 1 and self.aggregation != "shares":
            raise ValueError(f"{self.aggregation} has no helpers; they belong to --aggregation shares")
        if self.mechanism == "laplace" and (self.has_limits or self.rebalance):
            raise ValueError("limits and --rebalance need gaussian noise; leave out --mechanism")
        if (self.rebalance or self.max_recgap is not None) and not (
            self.group and len(self.named_groups) > 1
        ):
            raise ValueError(
                "--rebalance and --max-recgap need public groups, as in --group gender --group-names F,M"
            )
        return self


PLANNED = {*PrivacyOptions.model_fields, "model", "trainer", "rank", "head", "rounds", "start", "silos"}
"""The training settings that a plan takes into account."""


class Population(BaseModel):
    """Population"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    users: int = Field(ge=1, le=MAX_USERS)
    items: int = Field(ge=2, le=MAX_ITEMS)
    history_length: float = Field(default=50, ge=1, le=MAX_ITEMS)
