"""Settings that every trainer has, and the place for those that one trainer adds."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, PrivateAttr, model_serializer, model_validator
from pydantic.fields import FieldInfo

from veilrec.models.gradient.options import GradientOptions
from veilrec.models.registry import TRAINERS, added_options
from veilrec.options import parse


class ModelOptions(GradientOptions):
    """Model"""

    model: str = Field(default="mf", description="mf or mult-vae.")
    trainer: str | None = Field(
        default=None,
        description="blend (mf's default), blend-sgd (mult-vae's), the unblended spectral and dp-sgd, "
        "or the baseline dpals.",
    )
    rank: int | None = Field(
        default=None, ge=1, le=512, description="Latent factors. Default: chosen privately."
    )
    head: int | None = Field(
        default=None, ge=2, description="Items with learned factors. Default: chosen privately."
    )
    rounds: int | None = Field(
        default=None, ge=0, le=10_000, description="Training rounds. Default: chosen for you."
    )
    item_prior: bool = Field(
        default=True, description="Use the items' vectors and attributes, such as genres and titles."
    )
    amr: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="Weigh item vectors as if an adversary moved each by this part of its length (AMR).",
    )

    _added: dict[str, Any] = PrivateAttr(default={})
    """The chosen trainer's own settings. They are given, read and stored like the fields."""

    @classmethod
    def option_fields(cls) -> dict[str, FieldInfo]:
        """The fields, and the settings that trainers and plugins add."""
        added = {name: field for own in added_options() for name, field in own.model_fields.items()}
        return added | cls.model_fields

    @model_validator(mode="wrap")
    @classmethod
    def _take_added(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(values, dict):
            return validate(values)
        names = {name for own in added_options() for name in own.model_fields}
        given = {name: value for name, value in values.items() if name in names}
        if clash := names & cls.model_fields.keys():
            raise ValueError(f"a plugin adds the option {min(clash)}, which veilrec has already; rename it")
        options = validate({name: value for name, value in values.items() if name not in names})
        trainers = TRAINERS.get(options.model, {})
        entry = trainers.get(options.trainer or next(iter(trainers), ""))
        if entry and entry.options in added_options():
            own = entry.options.model_fields
            options._added = parse(entry.options, {n: v for n, v in given.items() if n in own}).model_dump()
        if stray := given.keys() - options._added.keys():
            raise ValueError(f"--{min(stray).replace('_', '-')} has no meaning for {options.model}")
        return options

    @model_serializer(mode="wrap")
    def _with_added(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        fields = dump(self)
        return fields | self._added if "model" in fields else fields

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        yield from super().__repr_args__()
        yield from self._added.items()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and name in self._added:
                return self._added[name]
            return super().__getattr__(name)
