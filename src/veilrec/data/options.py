"""How to read, filter and split a data set."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    model_validator,
)

_MEANING = ("min_rating", "zeros", "keep", "user_column", "item_column", "rating_column", "time_column")
FRAME_PREFIX = "<data frame "


class NamedFrame(str):
    """A data frame in place of a path. Its text, which settings store, is a digest of its content."""

    frame: Any


def _path_or_frame(given: Any) -> str | None:
    if given is None or isinstance(given, str):
        return given
    if isinstance(given, os.PathLike):
        return str(os.fspath(given))
    # Imported here so that holding options does not load polars.
    from veilrec.data.sources import frame_table

    if (table := frame_table(given)) is None:
        raise ValueError("Give a path, or a pandas or polars frame")
    named = NamedFrame(f"{FRAME_PREFIX}{table.digest()[:16]}>")
    named.frame = given
    return named


TableSource = Annotated[
    str | None,
    PlainValidator(_path_or_frame, json_schema_input_type=str | None),
    PlainSerializer(lambda source: source),
]
"""The type of a setting that takes a table's path or a data frame."""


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


class CatalogueOptions(TableOptions):
    """Data"""

    item_vectors: TableSource = Field(
        default=None, description="Table of public item vectors: an id and its numbers on each row."
    )


class DataOptions(CatalogueOptions):
    """Data"""

    model_config = ConfigDict(allow_inf_nan=False)

    user_column: str | None = Field(default=None, description="Name or number (from 1) of the user column.")
    rating_column: str | None = Field(default=None, description="Name or number (from 1) of the ratings.")
    time_column: str | None = Field(default=None, description="Name or number (from 1) of the time column.")
    min_rating: float | None = Field(default=None, description="Rows rated lower are seen, but not liked.")
    zeros: Literal["liked", "seen"] | None = Field(
        default=None, description="Whether a rating of 0 is a like with no rating, or seen but not liked."
    )
    keep: list[str] | None = Field(
        default=None, description="Read only the rows with COLUMN=VALUE, such as event=purchase."
    )
    line_per_user: bool = Field(default=False, description="Each line is a user and then all their items.")
    k_core: int = Field(
        default=0, ge=0, description="Keep only users and items with at least this many interactions."
    )
    split: Literal["random", "time", "last", "future"] = Field(
        default="random",
        description="Hold out a random or the latest part of each user's items, their last item, "
        "or the latest tenth of all rows.",
    )
    holdout: float = Field(
        default=0.2, gt=0, lt=1, description="Share of each user's items held out, rounded down."
    )
    users: TableSource = Field(default=None, description="Table of user attributes, one row per user.")
    items: TableSource = Field(default=None, description="Table of item attributes, one row per item.")
    listed_only: bool = Field(
        default=False,
        description="Drop rows whose item is not in the item table, so the catalogue is only that.",
    )
    date_format: str | None = Field(
        default=None, description="How dates are written, such as %d/%m/%Y, where that is ambiguous."
    )

    _inherited: frozenset[str] = PrivateAttr(default=frozenset())

    @model_validator(mode="after")
    def _check_holdout(self) -> Self:
        if self.split in ("last", "future") and self.holdout != DataOptions.model_fields["holdout"].default:
            raise ValueError(f"--split {self.split} takes no --holdout; use --split time for a share")
        return self

    def as_trained(self, settings: Mapping[str, Any]) -> Self:
        """These options, with the columns and what counts as a like taken from a run's `settings`.

        An option that is given wins. One that is inherited applies only to a table that has its column.
        """
        kept = {name: settings.get(name) for name in _MEANING if getattr(self, name) is None}
        options = self.model_copy(update=kept)
        options._inherited = self._inherited | {name for name, value in kept.items() if value is not None}
        return options

    def inherits(self, name: str) -> bool:
        return name in self._inherited

    @property
    def columns(self) -> dict[str, str]:
        """The columns that were chosen, by role."""
        chosen = {role: getattr(self, f"{role}_column") for role in ("user", "item", "rating", "time")}
        return {role: name for role, name in chosen.items() if name is not None}


ITEM_TABLE_SETTINGS = frozenset({"items", *CatalogueOptions.model_fields})


def table_reading(options: BaseModel) -> DataOptions:
    """How to read an item or risk table, from whichever `CatalogueOptions` are among `options`."""
    return DataOptions(**options.model_dump(include=set(CatalogueOptions.model_fields)))
