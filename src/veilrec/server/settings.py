"""Everything that decides how a federation trains, whether it is simulated or deployed."""

from typing import Self

from pydantic import model_validator

from veilrec.models.options import ModelOptions
from veilrec.privacy.options import PrivacyOptions
from veilrec.server.options import DefenceOptions


class TrainingSettings(DefenceOptions, PrivacyOptions, ModelOptions):
    @model_validator(mode="after")
    def _check_noise(self) -> Self:
        if self.mechanism == "laplace" and self.noise_at != "device":
            raise ValueError("laplace noise is for local privacy only, so it needs --noise-at device")
        if self.helpers != 1 and self.aggregation != "shares":
            raise ValueError(f"{self.aggregation} has no helpers; they belong to --aggregation shares")
        return self
