"""Settings of a new federation, and of an audit in it."""

from typing import Any, Self

from pydantic import Field, model_validator

from veilrec.data.options import CatalogueOptions, TableOptions
from veilrec.evaluation.options import LimitOptions
from veilrec.protocol.options import FederationOptions, JobOptions
from veilrec.training.options import TrainingSettings


class AuditJob(JobOptions, LimitOptions, TableOptions):
    """Audit"""

    epsilon: float = Field(ge=0.001, le=100)


class FoundingSettings(FederationOptions, TrainingSettings, CatalogueOptions):
    @model_validator(mode="before")
    @classmethod
    def _refuse_seed(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "seed" in values:
            raise ValueError("a deployment takes no seed, since seeded noise protects nobody")
        return values

    @model_validator(mode="after")
    def _check_deployable(self) -> Self:
        if self.sees_updates:
            raise ValueError(f"{self.defense} is for simulations; a deployment's server never keeps updates")
        if self.device != "cpu":
            raise ValueError(
                "--device cuda is for simulations; a node without a GPU would pay and add nothing"
            )
        if self.noise_at == "silo" and not self.silos:
            raise ValueError("--noise-at silo needs --silos")
        if self.noise_at == "device" and self.silos:
            raise ValueError("a silo's users have no devices to add noise on; use --noise-at silo")
        return self
