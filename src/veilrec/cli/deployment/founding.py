"""`veilrec deploy init`."""

import math
from functools import partial
from pathlib import Path

from veilrec.data.attributes import DEFAULTS, read_attributes, read_risk
from veilrec.data.dataset import Catalogue, canonical_order
from veilrec.errors import DataError
from veilrec.federation.founding import found
from veilrec.federation.terms import Federation
from veilrec.models.registry import trainer_name
from veilrec.server.gate import Gate
from veilrec.server.operations.settings import FoundingSettings
from veilrec.server.operations.sizing import run_rounds
from veilrec.server.settings import TrainingSettings
from veilrec.server.training import protocol_for


def init(folder: Path, items: Path, settings: FoundingSettings) -> Federation:
    catalogue = _catalogue(items, settings.risk)
    settings = settings.model_copy(update={"trainer": trainer_name(settings), "risk": None})
    if settings.has_limits:
        # The settings are about to be pinned, so a limit that cannot be checked must show now.
        Gate.of(catalogue, settings)
    training = settings.model_dump(include=set(TrainingSettings.model_fields) - {"epsilon", "delta"})
    return found(
        folder, catalogue, settings, settings, training, partial(protocol_for, settings), run_rounds(settings)
    )


def _catalogue(items: Path, risk: str | None) -> Catalogue:
    """Risk scores become part of it, so that every party has them."""
    table = read_attributes(items, "item", DEFAULTS)
    if len(ids := canonical_order(table.rows)) < 2:
        raise DataError(f"{items} must list at least two items")
    catalogue = Catalogue(ids, table.aligned(ids))
    if risk is None:
        return catalogue
    scores = tuple("" if math.isnan(score) else str(score) for score in read_risk(risk, catalogue).tolist())
    return Catalogue(ids, catalogue.attributes | {"risk": scores})
