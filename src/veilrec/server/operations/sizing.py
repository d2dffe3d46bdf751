"""The most rounds that a job can take, known before it starts."""

import math

from veilrec.models.gradient.plan import RECIPES
from veilrec.models.registry import trainer_name
from veilrec.models.spectral.plan import ROUNDS
from veilrec.server.settings import TrainingSettings

AUDIT_ROUNDS = 2
# Counts of items and groups, a spectral start, votes, erasure and the gate.
_OTHER_ROUNDS = 16


def run_rounds(settings: TrainingSettings) -> int:
    recipe = RECIPES[settings.start]
    gradient_rounds = recipe.private_rounds if math.isfinite(settings.epsilon) else recipe.open_rounds
    usual = gradient_rounds if trainer_name(settings) == "dp-sgd" else ROUNDS
    return (usual if settings.rounds is None else settings.rounds) + _OTHER_ROUNDS
