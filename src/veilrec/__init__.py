"""A federated recommender with user-level differential privacy."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from veilrec.errors import VeilrecError

if TYPE_CHECKING:
    from veilrec.api.recommend import load, recommend
    from veilrec.api.train import train
    from veilrec.runs.run import Run

__all__ = ["Run", "VeilrecError", "load", "recommend", "train"]

# Imported on first use, so that the command starts quickly and a device loads only what it runs.
_HOMES = {
    "Run": "runs.run",
    "attack": "api.attack",
    "audit": "api.audit",
    "load": "api.recommend",
    "plan": "api.plan",
    "privacy_audit": "api.privacy_audit",
    "recommend": "api.recommend",
    "study": "api.study",
    "train": "api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'veilrec' has no attribute {name!r}")
    globals()[name] = value = resolve_name(f"veilrec.{_HOMES[name]}:{name}")
    return value
