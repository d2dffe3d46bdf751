"""A federated recommender with user-level differential privacy."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from veilrec.errors import VeilrecError

if TYPE_CHECKING:
    from veilrec.api.lists import factors, load, recommend, similar
    from veilrec.api.measuring import attack, audit, compare, feedback, frontier, privacy_audit, study
    from veilrec.api.training import export, plan, train
    from veilrec.training.run import Run

__all__ = [
    "Run",
    "VeilrecError",
    "attack",
    "audit",
    "compare",
    "export",
    "factors",
    "feedback",
    "frontier",
    "load",
    "plan",
    "privacy_audit",
    "recommend",
    "similar",
    "study",
    "train",
]

# Imported on first use, so that the command starts quickly and a device loads only what it runs.
_HOMES = {
    "training.run": ("Run",),
    "api.training": ("export", "plan", "train"),
    "api.lists": ("factors", "load", "recommend", "similar"),
    "api.measuring": ("attack", "audit", "compare", "feedback", "frontier", "privacy_audit", "study"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'veilrec' has no attribute {name!r}")
    home = next(home for home, names in _HOMES.items() if name in names)
    globals()[name] = value = resolve_name(f"veilrec.{home}:{name}")
    return value
