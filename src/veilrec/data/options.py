"""How to read, filter and split a data set."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

_MEANING = ("min_rating",)


class TableOptions(BaseModel):
    """Data"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    item_column: str | None = Field(default=None, description="Name or number (from 1) of the item column.")
    encoding: str | None = Field(
        default=None, description="Encoding of text files that are not UTF-8, such as cp1252."
    )
    decimal: Literal["point", "comma"] | None = Field(
        default=None, description="The decimal mark, where numbers such as 1,234 are ambiguous."
    )


class DataOptions(TableOptions):
    """Data"""

    model_config = ConfigDict(allow_inf_nan=False)

    user_column: str | None = Field(default=None, description="Name or number (from 1) of the user column.")
    rating_column: str | None = Field(default=None, description="Name or number (from 1) of the ratings.")
    time_column: str | None = Field(default=None, description="Name or number (from 1) of the time column.")
    min_rating: float | None = Field(default=None, description="Keep only rows rated at least this.")
    k_core: int = Field(
        default=0, ge=0, description="Keep only users and items with at least this many interactions."
    )
    split: Literal["random", "time"] = Field(
        default="random", description="Hold out a random part of each user's items, or the latest."
    )
    holdout: float = Field(
        default=0.2, gt=0, lt=1, description="Share of each user's items held out, rounded down."
    )
    users: str | None = Field(default=None, description="Table of user attributes, one row per user.")
    items: str | None = Field(default=None, description="Table of item attributes, one row per item.")
    listed_only: bool = Field(
        default=False,
        description="Drop rows whose item is not in the item table, so the catalogue is only that.",
    )
    date_format: str | None = Field(
        default=None, description="How dates are written, such as %d/%m/%Y, where that is ambiguous."
    )

    def as_trained(self, settings: Mapping[str, Any]) -> Self:
        """These options, with what counts as a like taken from a run's `settings` unless it is given."""
        kept = {name: settings[name] for name in _MEANING if name in settings and getattr(self, name) is None}
        return self.model_copy(update=kept)

    @property
    def columns(self) -> dict[str, str]:
        """The columns that were chosen, by role."""
        chosen = {
            "user": self.user_column,
            "item": self.item_column,
            "rating": self.rating_column,
            "time": self.time_column,
        }
        return {role: name for role, name in chosen.items() if name is not None}


ITEM_TABLE_SETTINGS = frozenset({"items", *TableOptions.model_fields})


def table_reading(options: BaseModel) -> DataOptions:
    """How to read an item or risk table, from whichever `TableOptions` are among `options`."""
    return DataOptions(**options.model_dump(include=set(TableOptions.model_fields)))
