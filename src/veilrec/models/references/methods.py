"""The references by name, with the settings that each one tries."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name

import numpy as np

from veilrec.data.dataset import Dataset
from veilrec.errors import DataError, SettingsError, require_extra
from veilrec.models.references.base import Fit

# A matrix of item pairs takes 576 MB at this size, and a method holds up to four.
MOST_PAIRED_ITEMS = 12_000
MOST_NETWORK_ITEMS = 50_000


@dataclass(frozen=True)
class Method:
    name: str
    function: str
    """As `module:name`, so that its library is imported only when it runs."""
    ladders: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """Each setting's values, in the order in which they are tried."""
    extra: str | None = None
    most_items: int | None = None
    beyond: str = ""
    """What it does with more items than that."""

    @property
    def middle(self) -> dict[str, float]:
        return {setting: ladder[len(ladder) // 2] for setting, ladder in self.ladders.items()}

    @property
    def follows_order(self) -> bool:
        return "decay" in self.ladders

    def check(self, data: Dataset) -> None:
        """Refuse before any work is done."""
        if self.extra:
            require_extra(self.extra, f"the reference {self.name}")
        if self.follows_order and (data.times is None or np.isnan(data.times).any()):
            raise DataError(f"{self.name} needs a time on every row; name the column with --time-column")

    def notes(self, data: Dataset) -> list[str]:
        if self.most_items and data.description.items > self.most_items:
            return [f"With more than {self.most_items:,} items, {self.name} is approximate: {self.beyond}."]
        return []

    def prepare(self, data: Dataset, seed: int) -> Fit:
        start: Callable[[Dataset, int], Fit] = resolve_name(f"{__package__}.{self.function}")
        return start(data, seed)


_KNN = {
    "by_target": (1, 0),
    "item_damping": (0.5, 0.35, 0.2, 0.1, 0.0),
    "user_damping": (0.0, 0.5, 1.0),
    "neighbours": (500, 150, 50, 15, 5),
}
_IN_PARTS = MOST_PAIRED_ITEMS, "each item is regressed on a neighbourhood of related items, and not on all"

METHODS = {
    method.name: method
    for method in (
        Method("random", "base:random"),
        Method("popularity", "base:popularity"),
        Method("local-only", "base:local_only", extra="references"),
        Method("item-knn", "neighbours:item_knn", _KNN),
        Method("decayed-knn", "neighbours:item_knn", {"decay": (1.0, 0.9, 0.75, 0.5, 0.25, 0.1), **_KNN}),
        Method("bpr", "linear:bpr", {"epochs": (10, 20, 40, 80, 160)}, "references"),
        Method("als", "linear:als", {"penalty": (100, 50, 25, 12, 6, 3, 1)}, "references"),
        Method("slim", "linear:slim", {"penalty": (1000, 250, 60, 15)}, None, *_IN_PARTS),
        Method("ease", "linear:ease", {"penalty": (4000, 1500, 600, 250, 100, 40, 15)}, None, *_IN_PARTS),
        Method(
            "mult-vae",
            "mult_vae:mult_vae",
            {"epochs": (5, 10, 15, 22, 32, 48, 72)},
            "torch",
            MOST_NETWORK_ITEMS,
            "it learns that many of the most popular, and the rest follow by popularity",
        ),
    )
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise SettingsError(f"there is no reference {name!r}; choose from {', '.join(METHODS)}")
    return METHODS[name]
