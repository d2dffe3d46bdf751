"""A federated recommender with user-level differential privacy."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from veilrec.errors import VeilrecError

if TYPE_CHECKING:
    from veilrec.api.attack import attack
    from veilrec.api.audit import audit, feedback
    from veilrec.api.compare import compare
    from veilrec.api.export import export
    from veilrec.api.frontier import frontier
    from veilrec.api.plan import plan
    from veilrec.api.privacy_audit import privacy_audit
    from veilrec.api.recommend import factors, load, recommend, similar
    from veilrec.api.study import study
    from veilrec.api.train import train
    from veilrec.runs.run import Run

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
# A call lives in the module of its own name under `api`, unless it is listed here.
_HOMES = {
    "Run": "runs.run",
    "factors": "api.recommend",
    "feedback": "api.audit",
    "load": "api.recommend",
    "similar": "api.recommend",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'veilrec' has no attribute {name!r}")
    globals()[name] = value = resolve_name(f"veilrec.{_HOMES.get(name, f'api.{name}')}:{name}")
    return value
