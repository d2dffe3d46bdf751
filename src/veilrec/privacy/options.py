"""Settings of the private sum."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Mechanism = Literal["gaussian", "laplace"]
Aggregation = Literal["shares", "ckks", "plain"]
NoisePlace = Literal["aggregators", "silo", "device"]


class PrivacyOptions(BaseModel):
    """Privacy"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    epsilon: float = Field(
        default=4.0,
        gt=0,
        allow_inf_nan=True,
        description="User-level budget for the whole run; inf adds no noise.",
    )
    delta: float | None = Field(
        default=None,
        ge=1e-10,
        lt=1,
        description="Chance that the guarantee fails. Default: 1e-5, or less than 1/users.",
    )
    aggregation: Aggregation = Field(default="shares", description="How reports are summed.")
    helpers: int = Field(default=1, ge=1, le=8, description="Aggregators beside the server, under shares.")
    noise_at: NoisePlace = Field(
        default="aggregators", description="Who adds the noise, and so who is trusted."
    )
    mechanism: Mechanism = Field(
        default="gaussian", description="The kind of noise; laplace needs --noise-at device."
    )
    min_cohort: int | None = Field(
        default=None,
        ge=1,
        description="Fewest reports that a released sum may hold. Default: 10 devices or 2 silos.",
    )
    participation: float = Field(
        default=1.0, gt=0, le=1, description="Share of the clients asked in each round."
    )
    visits: int | None = Field(
        default=None,
        ge=1,
        le=10_000,
        description="Rounds in which each device is online. Default: all of them.",
    )
