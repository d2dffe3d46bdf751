"""A federated recommender with user-level differential privacy."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from veilrec.errors import VeilrecError

if TYPE_CHECKING:
    from veilrec.api import deploy
    from veilrec.api.embed import Device
    from veilrec.api.lists import factors, load, recommend, similar
    from veilrec.api.measuring import attack, audit, compare, feedback, frontier, privacy_audit, study
    from veilrec.api.training import demo, export, plan, train
    from veilrec.api.vectors import embed
    from veilrec.training.run import Run

__all__ = [
    "Device",
    "Run",
    "VeilrecError",
    "attack",
    "audit",
    "compare",
    "demo",
    "deploy",
    "embed",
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
_MODULES = {
    "training.run": ("Run",),
    "api.embed": ("Device",),
    "api.training": ("demo", "export", "plan", "train"),
    "api.vectors": ("embed",),
    "api.lists": ("factors", "load", "recommend", "similar"),
    "api.measuring": ("attack", "audit", "compare", "feedback", "frontier", "privacy_audit", "study"),
}


# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "deploy":
            return resolve_name("veilrec.api.deploy")
        for module, names in _MODULES.items():
            if name in names:
                return resolve_name(f"veilrec.{module}:{name}")
        raise AttributeError(f"module 'veilrec' has no attribute {name!r}")
