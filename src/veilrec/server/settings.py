"""Everything that decides how a federation trains, whether it is simulated or deployed."""

from typing import Self

from pydantic import Field, model_validator

from veilrec.evaluation.options import LimitOptions
from veilrec.models.options import ModelOptions
from veilrec.privacy.options import PrivacyOptions
from veilrec.server.options import DefenceOptions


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
