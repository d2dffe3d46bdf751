"""Everything that decides a simulated run, audit or attack."""

import math
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from veilrec.client.options import ListOptions
from veilrec.data.options import DataOptions, TableSource
from veilrec.evaluation.options import CompareOptions, LimitOptions, MetricOptions
from veilrec.training.options import TrainingSettings

# These change where and how fast a run goes, but not its result.
EXECUTION = {"workers", "ray"}
_HARM_OVER_DEVICES = {
    "krum": "publish one user's update as the model",
    "median": "be zero for almost every item",
}


class SplitOptions(BaseModel):
    """Test rows and seed"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    test: TableSource = Field(
        default=None,
        description="A file of test rows, or none to train on everything. Default: hold some rows out.",
    )
    seed: int | None = Field(default=None, ge=0, description="Make the run repeatable, and so not private.")


class SplitSettings(SplitOptions, DataOptions):
    """All that decides which rows are trained on and which are tested."""


class CompareSettings(SplitSettings, CompareOptions):
    """Those of `veilrec compare`."""


class SimulationOptions(BaseModel):
    """Simulation"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    workers: int | None = Field(
        default=None, ge=1, le=256, description="Processes that host the clients. Default: up to one a core."
    )
    ray: str | None = Field(
        default=None, description="Host the clients on the Ray cluster whose head is at this HOST:PORT."
    )
    sums: Literal["protocol", "direct"] = Field(
        default="protocol",
        description="How sums are made. direct is faster: the same bounds and noise, with no cryptography.",
    )
    public_catalogue: bool = Field(
        default=False,
        description="Declare that the items in the data are public, so that the run may name all of them.",
    )
    dropout: float = Field(default=0.0, ge=0, lt=1, description="Chance that a client misses a round.")
    silos: int | None = Field(
        default=None, ge=1, description="Group the users into this many silos, each one client."
    )
    silo_skew: float = Field(
        default=0.0, ge=0, le=4, description="Silo k holds users in proportion to 1/k^skew; 0 is even."
    )
    silo_column: str | None = Field(default=None, description="User attribute that names each user's silo.")


class Settings(TrainingSettings, SimulationOptions, SplitSettings):
    @property
    def has_silos(self) -> bool:
        return bool(self.silos or self.silo_column)

    def stored(self) -> dict[str, Any]:
        """As JSON values, which `Settings` reads back."""
        values = self.model_dump(exclude={*EXECUTION, *MetricOptions.model_fields})
        return values | {"epsilon": "inf"} if math.isinf(self.epsilon) else values

    @model_validator(mode="after")
    def _check_silos(self) -> Self:
        if self.silos and self.silo_column:
            raise ValueError("give --silos or --silo-column, not both")
        if self.visits and self.has_silos:
            raise ValueError("--visits is for devices; a silo is expected in every round")
        if self.silo_skew and not self.silos:
            raise ValueError("--silo-skew needs --silos")
        if self.noise_at == "silo" and not self.has_silos:
            raise ValueError("--noise-at silo needs --silos or --silo-column")
        if self.noise_at == "device" and self.has_silos:
            raise ValueError("a silo's users have no devices to add noise on; use --noise-at silo")
        return self

    @model_validator(mode="after")
    def _check_defence(self) -> Self:
        name = self.defense
        if not self.sees_updates:
            return self
        if self.aggregation != "plain":
            raise ValueError(
                f"{name} needs the updates, which {self.aggregation} hides; use --aggregation plain"
            )
        if self.sums == "direct":
            raise ValueError(f"{name} needs the updates, which direct sums never form; use --sums protocol")
        if name == "detector" and (self.has_silos or self.noise_at != "aggregators"):
            raise ValueError("the detector reads each user's profile, which silos and local noise hide")
        if name in _HARM_OVER_DEVICES and not self.has_silos:
            raise ValueError(f"over devices, {name} would {_HARM_OVER_DEVICES[name]}; use --silos")
        if self.noise_at == "aggregators" and math.isfinite(self.epsilon):
            raise ValueError(
                f"one user's effect on {name} has no known bound, so no epsilon can be claimed; "
                "use --epsilon inf"
                + ("" if name == "detector" else ", or add the noise first with --noise-at")
            )
        return self


class TrainSettings(Settings, MetricOptions):
    """Those of `veilrec train`, which also measures the model."""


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


Goal = Literal["push", "bury", "degrade"]


class AttackOptions(BaseModel):
    """Attack"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    attack: str = Field(
        description="Fake profiles: random, average, popular, bandwagon, love-hate or optimized. "
        "Forged reports: scale, sign-flip, noise, promote, fedrecattack or adaptive. "
        "A provider's content: stuffing, fgsm or pgd."
    )
    attackers: float = Field(default=0.05, gt=0, le=1, description="Dishonest clients added, per honest one.")
    target: str | None = Field(
        default=None, description="The item to push or bury. Default: a random rare one, or a popular one."
    )
    goal: Goal | None = Field(
        default=None,
        description="What to aim at, where there is a choice: love-hate can bury the target, "
        "and adaptive can degrade the whole model.",
    )
    fillers: int | None = Field(
        default=None,
        ge=1,
        description="Other items in a fake profile. Default: as many as a median user has. "
        "For stuffing, the most labels.",
    )
    when: Literal["after", "before"] = Field(
        default="after", description="Whether a provider changes its item before training or after it."
    )
    encoder: str | None = Field(
        default=None,
        description="The --model of `veilrec embed` that made the vectors, for a provider to use.",
    )
    pictures: str | None = Field(default=None, description="The folder of pictures, for fgsm and pgd.")
    bound: int = Field(default=8, ge=1, le=255, description="How far they move a pixel, in levels of 255.")
    towards: Literal["score", "category"] = Field(
        default="score", description="What they aim at: users' scores, or the most liked other genre."
    )


class AttackSettings(AttackOptions, Settings):
    pass
