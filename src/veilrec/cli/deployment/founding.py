"""`veilrec deploy init`."""

import math
from functools import partial
from pathlib import Path

from veilrec.data.attributes import read_attributes, read_risk
from veilrec.data.dataset import Catalogue, canonical_order
from veilrec.data.options import DataOptions, table_reading
from veilrec.errors import DataError
from veilrec.federation.founding import Needs, found
from veilrec.federation.home import Home
from veilrec.federation.options import MAX_ITEMS
from veilrec.models.registry import trainer_name
from veilrec.server.operations.settings import FoundingSettings
from veilrec.server.operations.sizing import message_mb, run_rounds
from veilrec.server.operations.trial import try_settings
from veilrec.server.settings import TrainingSettings
from veilrec.server.training import protocol_for


def init(folder: Path, items: Path, settings: FoundingSettings) -> None:
    catalogue = _catalogue(items, settings.risk, table_reading(settings))
    settings = settings.model_copy(update={"trainer": trainer_name(settings), "risk": None})
    training = settings.model_dump(include=set(TrainingSettings.model_fields) - {"epsilon", "delta"})
    needs = Needs(run_rounds(settings), message_mb(settings, len(catalogue)))
    try_settings(catalogue, settings)
    found(folder, catalogue, settings, settings, training, partial(protocol_for, settings), needs)


def summary(folder: Path) -> str:
    """What was pinned, and what a first run or an audit would find missing."""
    home = Home(folder / "server")
    federation, clients = home.federation, home.enrolment().clients
    run, total, least = federation.run_epsilon, federation.total_epsilon, federation.protocol.min_cohort
    lines = [
        f"Made {folder} for {len(federation.items):,} items. Give each party its own folder, and no other.",
        f"Fingerprint: {home.fingerprint}",
    ]
    if clients < least:
        lines.append(f"Note: a round needs {least} clients (--min-cohort), so enrol {least - clients} more.")
    if run == total < math.inf:
        lines.append(f"Note: one run can spend all of epsilon {total:g}, leaving no audit (--total-epsilon).")
    return "\n".join(lines)


def _catalogue(items: Path, risk: str | None, reading: DataOptions) -> Catalogue:
    """Risk scores become part of it, so that every party has them."""
    table = read_attributes(items, "item", reading)
    if not 2 <= len(table.rows) <= MAX_ITEMS:
        raise DataError(f"{items} lists {len(table.rows):,} items, and a deployment takes 2 to {MAX_ITEMS:,}")
    ids = canonical_order(table.rows)
    catalogue = Catalogue(ids, table.aligned(ids))
    if risk is None:
        return catalogue
    scores = tuple(
        "" if math.isnan(own) else str(own) for own in read_risk(risk, catalogue, reading).tolist()
    )
    return Catalogue(ids, catalogue.attributes | {"risk": scores})
