"""The references by name, with the settings that each one tries."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name

from veilrec.data.dataset import Dataset
from veilrec.errors import DataError, SettingsError, require_extra
from veilrec.models.references.base import Fit

# A matrix of item pairs takes 576 MB at this size, and a method holds up to four.
_MOST_PAIRED_ITEMS = 12_000
_MOST_NETWORK_ITEMS = 50_000


@dataclass(frozen=True)
class Method:
    name: str
    function: str
    """As `module:name`, so that its library is imported only when it runs."""
    setting: str | None = None
    ladder: tuple[float, ...] = (0,)
    """Values of `setting`, in the order in which they are tried."""
    extra: str | None = None
    most_items: int | None = None

    def check(self, data: Dataset) -> None:
        """Refuse before any work is done."""
        if self.extra:
            require_extra(self.extra, f"the reference {self.name}")
        if self.most_items and data.description.items > self.most_items:
            raise DataError(
                f"{self.name} is dense and takes up to {self.most_items:,} items, not "
                f"{data.description.items:,}; drop rare items with --k-core"
            )

    def prepare(self, data: Dataset, seed: int) -> Fit:
        start: Callable[[Dataset, int], Fit] = resolve_name(f"{__package__}.{self.function}")
        return start(data, seed)


METHODS = {
    method.name: method
    for method in (
        Method("random", "base:random"),
        Method("popularity", "base:popularity"),
        Method("local-only", "base:local_only", extra="references"),
        Method("item-knn", "linear:item_knn", "neighbours", (5, 15, 50, 150, 500), "references"),
        Method("bpr", "linear:bpr", "epochs", (10, 20, 40, 80, 160), "references"),
        Method("als", "linear:als", "penalty", (100, 50, 25, 12, 6, 3, 1), "references"),
        Method("slim", "linear:slim", "penalty", (1000, 250, 60, 15), "references", _MOST_PAIRED_ITEMS),
        Method(
            "ease",
            "linear:ease",
            "penalty",
            (4000, 1500, 600, 250, 100, 40, 15),
            most_items=_MOST_PAIRED_ITEMS,
        ),
        Method(
            "mult-vae",
            "mult_vae:mult_vae",
            "epochs",
            (5, 10, 15, 22, 32, 48, 72),
            extra="torch",
            most_items=_MOST_NETWORK_ITEMS,
        ),
    )
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise SettingsError(f"there is no reference {name!r}; choose from {', '.join(METHODS)}")
    return METHODS[name]
