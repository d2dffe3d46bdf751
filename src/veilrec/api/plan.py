"""`veilrec.plan`."""

from typing import Any

from veilrec.errors import SettingsError
from veilrec.options import parse
from veilrec.simulations.planning.forecast import forecast
from veilrec.simulations.planning.options import PLANNED, Population
from veilrec.simulations.settings import Settings


def plan(users: int, items: int, *, history_length: float = 50, **settings: Any) -> dict[str, Any]:
    """The noise, rounds and bytes per client that training would need. It reads no data.

    `settings` are those of `veilrec plan`, such as `epsilon=4`. `["estimate"]` says what is assumed.
    """
    population = parse(Population, {"users": users, "items": items, "history_length": history_length})
    parsed = parse(Settings, settings)
    if unused := sorted(parsed.model_fields_set - PLANNED):
        raise SettingsError(f"a plan takes no account of {unused[0]}; leave it out")
    return forecast(population, parsed)
