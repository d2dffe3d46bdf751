"""Integers modulo 2^256 as a value type for numba kernels, with +, - and *. LLVM does the carries.

In memory an element is four little-endian int64 words, and a vector is a flat, contiguous int64 array.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import models, overload, register_model

WORDS = 4

_BITS = ir.IntType(64 * WORDS)
_intrinsic: Any = extending.intrinsic  # untyped, because kernels call these without the first argument


class _ElementType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="RingElement")


@register_model(_ElementType)
class _ElementModel(models.PrimitiveModel):
    def __init__(self, manager: Any, element_type: _ElementType) -> None:
        super().__init__(manager, element_type, _BITS)


_ELEMENT = _ElementType()


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    vector = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(builder.bitcast(vector.data, _BITS.as_pointer()), [arguments[1]])


@_intrinsic
def lift(_: Any, value: Any) -> Any:
    """The element equal to a signed 64-bit integer."""
    return _ELEMENT(types.int64), lambda context, builder, signature, args: builder.sext(args[0], _BITS)


@_intrinsic
def load(_: Any, vector: Any, index: Any) -> Any:
    """Element `index` of a vector. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=1)

    return _ELEMENT(vector, types.intp), generate


@_intrinsic
def store(_: Any, vector: Any, index: Any, element: Any) -> Any:
    """Set element `index` of a vector. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=1)

    return types.void(vector, types.intp, _ELEMENT), generate


def _define(instruction: str, *operators: Callable) -> None:
    @_intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments)

        return _ELEMENT(_ELEMENT, _ELEMENT), generate

    def choose(left, right):  # type: ignore[no-untyped-def]  # numba wants the lambda's exact signature
        return (lambda left, right: apply(left, right)) if left == right == _ELEMENT else None

    for function in operators:
        overload(function)(choose)


_define("add", operator.add, operator.iadd)
_define("sub", operator.sub, operator.isub)
_define("mul", operator.mul)
