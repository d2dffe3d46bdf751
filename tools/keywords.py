"""Write the static types of the public calls' keywords from the settings classes: python tools/keywords.py"""

from collections.abc import Collection
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from veilrec.client.options import Candidates, ListOptions, RecommendOptions
from veilrec.data.options import ITEM_TABLE_SETTINGS, CatalogueOptions, DataOptions, TableOptions, TableSource
from veilrec.evaluation.options import LimitOptions
from veilrec.privacy.options import PrivacyOptions
from veilrec.protocol.options import JobOptions
from veilrec.server.options import AuditJob, FoundingSettings
from veilrec.simulations.health.options import FrontierOptions
from veilrec.simulations.options import (
    AttackSettings,
    AuditSettings,
    CanarySettings,
    CompareSettings,
    FeedbackSettings,
    Settings,
    TrainSettings,
)
from veilrec.training.options import PLANNED, TrainingSettings

TARGET = Path(__file__).parents[1] / "src/veilrec/api/keywords.py"
HEADER = '''"""The public keywords, with their defaults. Written by tools/keywords.py; do not edit."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

Table = Any
"""A path or a data frame. `candidates` can also be a list of ids."""
'''


def fields(
    kind: type[BaseModel], only: Collection[str] | None = None, without: Collection[str] = ()
) -> set[str]:
    """A line of source for each field."""
    return {
        line(name, field)
        for name, field in kind.model_fields.items()
        if name not in without and (only is None or name in only)
    }


def line(name: str, field: FieldInfo) -> str:
    is_table = any(get_args(kind)[1] in field.metadata for kind in (TableSource, Candidates))
    default = "" if field.is_required() or field.default in (None, ()) else f"  # {field.default}"
    return f"    {name}: {'Table' if is_table else spelt(field.annotation)}{default}"


def spelt(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " | ".join(map(spelt, parts))
    if origin is Literal:
        return "Literal[{}]".format(", ".join(f'"{part}"' for part in parts))
    if origin in (list, tuple):
        # A Sequence[str] would let one bare string pass.
        part = spelt(parts[0])
        return "list[str] | tuple[str, ...]" if part == "str" else f"Sequence[{part}]"
    if parts:
        return spelt(parts[0])
    return "None" if kind is NoneType else kind.__name__


# Each class inherits from earlier ones whose keywords it has too. Some are here only to be inherited.
CALLS = {
    "Reading": fields(TableOptions),
    "Catalogue": fields(CatalogueOptions),
    "ItemTable": fields(DataOptions, only=ITEM_TABLE_SETTINGS),
    "History": fields(DataOptions, without={"k_core", "split", "holdout", "items", "item_vectors"}),
    "Data": fields(DataOptions),
    "Lists": fields(ListOptions, only=ListOptions.__annotations__),
    "DeviceLists": fields(RecommendOptions, without=DataOptions.model_fields.keys() - ITEM_TABLE_SETTINGS),
    "Recommend": fields(RecommendOptions),
    "Compare": fields(CompareSettings),
    "Privacy": fields(PrivacyOptions),
    "Plan": fields(Settings, only=PLANNED),
    "Limits": fields(LimitOptions),
    "Training": fields(TrainingSettings),
    "Simulated": fields(Settings),
    "Train": fields(TrainSettings),
    "Attack": fields(AttackSettings),
    "PrivacyAudit": fields(CanarySettings),
    "Feedback": fields(FeedbackSettings),
    "Audit": fields(AuditSettings),
    "Frontier": fields(FrontierOptions),
    "Founding": fields(FoundingSettings, without={"items"}),
    "Job": fields(JobOptions),
    "AuditJob": fields(AuditJob, without={"epsilon"}),
}


def source() -> str:
    classes = []
    for place, (name, lines) in enumerate(CALLS.items()):
        bases, own = [], set(lines)
        for base in sorted([*CALLS][:place], key=lambda base: -len(CALLS[base])):
            if CALLS[base] <= own:
                bases.append(base)
                own -= CALLS[base]
        heading = f"class {name}({', '.join(bases or ['TypedDict'])}, total=False):"
        classes.append("\n".join([heading, *(sorted(own) or ["    pass"])]) + "\n")
    return "\n\n".join([HEADER, *classes])


if __name__ == "__main__":
    TARGET.write_text(source(), encoding="utf-8")
