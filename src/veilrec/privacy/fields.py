"""Types for the fields of queries and models, by which a device checks what the server sends it.

They change nothing in a simulation. A size has a name, such as "items", "head" or "rank". The federation
limits some names, and within one query or model a name means one size.
"""

import dataclasses
from collections.abc import Mapping
from functools import cache, partial
from types import EllipsisType
from typing import Annotated, Any, Self, get_type_hints

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    with_config,
)
from typing_extensions import TypedDict

from veilrec.errors import RefusedError

_STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)


@dataclasses.dataclass(frozen=True)
class Allowed:
    """What a federation allows: sizes by name, its pinned settings as JSON, and model classes by kind."""

    limits: Mapping[str, range]
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    models: Mapping[str, type] = dataclasses.field(default_factory=dict)
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    """Those met so far."""

    def afresh(self) -> Self:
        return dataclasses.replace(self, sizes={})

    def fits(self, name: str, size: int) -> bool:
        return size in self.limits.get(name, [size]) and self.sizes.setdefault(name, size) == size


def require(condition: object, reason: str = "it is outside the federation's terms") -> None:
    if not condition:
        raise ValueError(reason)


def checked(kind: type, values: Any, allowed: Allowed) -> dict[str, Any]:
    """`values`, if they are exactly the fields of the dataclass `kind`, each of its annotated type.

    A method `check_fields(allowed)` of that class can then `require` what one field's type cannot say.
    """
    try:
        fields = _adapter(kind).validate_python(values, context=allowed)
        if hasattr(kind, "check_fields"):
            kind(**fields).check_fields(allowed)
    except ValidationError as error:
        place = "".join(map(str, error.errors()[0]["loc"][:1]))[:40] or "form"
        raise RefusedError(f"the {place} of a {kind.__name__} is outside the federation's terms") from error
    except ValueError as error:
        raise RefusedError(f"a {kind.__name__} is refused: {error}") from error
    return fields


@cache
def _adapter(kind: type) -> TypeAdapter[dict[str, Any]]:
    hints = get_type_hints(kind, include_extras=True)
    fields = {field.name: hints[field.name] for field in dataclasses.fields(kind)}
    return TypeAdapter(with_config(_STRICT)(TypedDict(kind.__name__, fields)))  # type: ignore[operator]


def rule(holds: Any) -> AfterValidator:
    """A check `holds(value, allowed)` of a value that has its field's type."""

    def check(value: Any, info: Any) -> Any:
        require(holds(value, info.context))
        return value

    return AfterValidator(check)


@dataclasses.dataclass(frozen=True)
class _Array(AfterValidator):
    axes: tuple[str | EllipsisType, ...]


def axes_of(kind: type) -> dict[str, tuple[str | EllipsisType, ...]]:
    """The declared sizes of each array among the fields of the dataclass `kind`."""
    hints = get_type_hints(kind, include_extras=True).items()
    rules = ((name, own) for name, hint in hints for own in getattr(hint, "__metadata__", ()))
    return {name: own.axes for name, own in rules if isinstance(own, _Array)}


def array(dtypes: tuple[type, ...], *axes: str | EllipsisType) -> AfterValidator:
    """A finite array with these sizes, or with `...` of any shape."""
    return _Array(rule(partial(_holds, dtypes, axes)).func, axes)


def _holds(dtypes: tuple[type, ...], axes: tuple[Any, ...], value: np.ndarray, allowed: Allowed) -> bool:
    shaped = axes == (...,) or (value.ndim == len(axes) and all(map(allowed.fits, axes, value.shape)))
    return shaped and value.dtype in dtypes and bool(np.isfinite(value).all())


def reals(*axes: str | EllipsisType) -> AfterValidator:
    return array((np.float32, np.float64), *axes)


def integers(*axes: str) -> AfterValidator:
    return array((np.int32, np.int64), *axes)


def mask(*axes: str) -> AfterValidator:
    return array((np.bool_,), *axes)


def size(name: str) -> AfterValidator:
    """A whole number, or the length of a list, that is the size `name`."""
    return rule(lambda value, allowed: allowed.fits(name, value if isinstance(value, int) else len(value)))


def pinned(setting: str) -> AfterValidator:
    return rule(lambda value, allowed: value == allowed.settings[setting])


def record(kind: type, *, optional: bool = False) -> PlainValidator:
    """The fields of the dataclass `kind`, as a dict."""
    return PlainValidator(
        lambda values, info: None if optional and values is None else checked(kind, values, info.context)
    )


def checked_model(state: Any, allowed: Allowed) -> dict[str, Any]:
    """A model's state, if it is of an allowed kind and has that kind's fields."""
    kind = state.get("kind") if isinstance(state, dict) else None
    if not isinstance(kind, str) or kind not in allowed.models:
        raise RefusedError("the model is not of a kind that this federation trains")
    fields = {name: value for name, value in state.items() if name != "kind"}
    return {"kind": kind} | checked(allowed.models[kind], fields, allowed.afresh())


def _is_head(head: np.ndarray, allowed: Allowed) -> bool:
    return len(np.unique(head[(head >= 0) & (head < allowed.limits["items"][-1])])) == len(head)


def distinct_items(name: str) -> AfterValidator:
    """Distinct catalogue positions, as many as the size `name`."""
    return rule(
        lambda value, allowed: (
            _holds((np.int32, np.int64), (name,), value, allowed) and _is_head(value, allowed)
        )
    )


def is_text(value: str) -> bool:
    """Half a surrogate pair is valid in JSON, and cannot be printed."""
    return value.encode(errors="replace").decode() == value


# Pydantic would take an array of one entry for a float.
Number = Annotated[float, BeforeValidator(lambda value: None if isinstance(value, np.ndarray) else value)]
Share = Annotated[Number, Field(ge=0, le=1)]
Cap = Annotated[Number, Field(ge=1e-6, le=1)]
Text = Annotated[str, rule(lambda value, _: is_text(value))]
Reals = Annotated[np.ndarray, reals(...)]
Head = Annotated[np.ndarray, distinct_items("head")]
"""Distinct catalogue positions."""
ModelState = Annotated[dict[str, Any], PlainValidator(lambda state, info: checked_model(state, info.context))]
