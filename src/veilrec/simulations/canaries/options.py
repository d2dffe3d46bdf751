"""Settings of the empirical privacy audit."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from veilrec.simulations.settings import Settings


class CanaryOptions(BaseModel):
    """Privacy audit"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    canaries: int = Field(
        default=2000,
        ge=10,
        le=100_000,
        description="Planted users. More of them can refute a larger epsilon.",
    )
    confidence: float = Field(default=0.95, gt=0.5, lt=1, description="Confidence in the lower bound.")


class CanarySettings(CanaryOptions, Settings):
    @model_validator(mode="after")
    def _check_canaries(self) -> Self:
        if self.has_silos or self.noise_at != "aggregators" or self.dropout or self.sees_updates:
            raise ValueError(
                "the auditor must plant devices and subtract everyone else's exact sum, "
                "so it cannot test silos, local noise, dropouts or a defence that filters updates"
            )
        return self
