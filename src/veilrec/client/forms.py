"""Tests of received or stored values, which are arrays and JSON. Types are exact, and numbers finite."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from veilrec.errors import RefusedError

Form = Callable[[Any], bool]

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def require(values: Any, what: str, forms: Mapping[str, Form]) -> None:
    """`values` must have these fields and no others. A form can rely on the fields before its own."""
    if type(values) is not dict or values.keys() != forms.keys():
        raise RefusedError(f"{what} does not have the expected fields")
    for name, form in forms.items():
        if not form(values[name]):
            raise RefusedError(f"the {name} of {what} is outside the federation's terms")


def record(what: str, forms: Mapping[str, Form]) -> Form:
    def fits(values: Any) -> bool:
        require(values, what, forms)
        return True

    return fits


def number(low: float, high: float) -> Form:
    """A whole number must also fit a machine word."""
    return lambda value: (type(value) is float or whole(-(2**53), 2**53)(value)) and low <= value <= high


def whole(low: int, high: int) -> Form:
    return lambda value: type(value) is int and low <= value <= high


def exactly(pinned: object) -> Form:
    return lambda value: not isinstance(value, np.ndarray) and value == pinned


def text(value: Any) -> bool:
    """Half a surrogate pair is valid in JSON, and cannot be printed."""
    return type(value) is str and not _SURROGATE.search(value)


def flag(value: Any) -> bool:
    return type(value) is bool


def optional(form: Form) -> Form:
    return lambda value: value is None or form(value)


def several(form: Form, least: int, most: int) -> Form:
    return lambda value: type(value) is list and least <= len(value) <= most and all(map(form, value))


def in_order(*forms: Form) -> Form:
    return lambda value: (
        type(value) is list
        and len(value) == len(forms)
        and all(form(part) for form, part in zip(forms, value, strict=True))
    )


def array(dtypes: tuple[type, ...], *shape: int | range) -> Form:
    sizes = [size if isinstance(size, range) else (size,) for size in shape]
    return lambda value: (
        isinstance(value, np.ndarray)
        and value.dtype in dtypes
        and value.ndim == len(sizes)
        and all(size in allowed for size, allowed in zip(value.shape, sizes, strict=True))
        and bool(np.isfinite(value).all())
    )


def reals(*shape: int | range) -> Form:
    return array((np.float32, np.float64), *shape)


def mask(*shape: int | range) -> Form:
    return array((np.bool_,), *shape)
