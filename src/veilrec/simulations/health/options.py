"""Settings of the frontier."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from veilrec.data.options import DataOptions
from veilrec.privacy.options import Aggregation

_MOST_LAMBDAS, _LARGEST_LAMBDA = 20, 1000


class AgentOptions(BaseModel):
    """Environment and agents"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    risk: str | None = Field(default=None, description="A file of item,risk rows. Default: the items' own.")
    genres: int = Field(default=10, ge=2, le=30, description="How many of the largest genres are user types.")
    per_genre: int = Field(default=20, ge=10, le=200, description="Items of each genre that can be shown.")
    alpha: float = Field(
        default=0.95, gt=0, lt=1, description="CVaR is the mean risk of the worst 1 - alpha of users."
    )
    average_lambda: tuple[float, ...] = Field(
        default=(), description="An agent's weight on mean risk. Repeat it for more. Default: a range."
    )
    cvar_lambda: tuple[float, ...] = Field(
        default=(), description="An agent's weight on CVaR. Repeat it for more. Default: a range."
    )
    updates: int | None = Field(
        default=None, ge=4, le=10_000, description="Gradient steps. Default: 320, or 32 with --epsilon."
    )
    seed: int | None = Field(default=None, ge=0, description="Make the run repeatable, and so not private.")

    @field_validator("average_lambda", "cvar_lambda")
    @classmethod
    def _check_lambdas(cls, weights: tuple[float, ...]) -> tuple[float, ...]:
        if len(weights) > _MOST_LAMBDAS or not all(0 < weight <= _LARGEST_LAMBDA for weight in weights):
            raise ValueError(f"give up to {_MOST_LAMBDAS} values, above 0 and at most {_LARGEST_LAMBDA}")
        return weights


class FederationOptions(BaseModel):
    """Private training"""

    epsilon: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=True,
        description="User-level budget for all the agents together. Default: train centrally, not privately.",
    )
    delta: float | None = Field(
        default=None, gt=0, lt=1, description="Chance that the guarantee fails. Default: as for train."
    )
    aggregation: Aggregation = Field(default="shares", description="How reports are summed.")
    workers: int | None = Field(default=None, ge=1, le=256, description="Processes that host the clients.")


class FrontierOptions(AgentOptions, FederationOptions, DataOptions):
    @model_validator(mode="after")
    def _check_federation(self) -> Self:
        if self.epsilon is None and (given := self.model_fields_set & {"delta", "aggregation", "workers"}):
            raise ValueError(f"--{min(given)} is for private training, so it needs --epsilon")
        return self
