"""Integers modulo 2^256 for kernels, with +, - and *. Compiled, they are a type whose carries LLVM does.

In memory an element is four little-endian int64 words, and a vector is a flat, contiguous int64 array.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from veilrec.jit import compiled_as

WORDS = 4


@functools.cache
def _intrinsics() -> dict[str, Any]:
    from llvmlite import ir
    from numba import extending, types

    bits = ir.IntType(64 * WORDS)
    intrinsic: Any = extending.intrinsic  # untyped, because kernels call these without the first argument

    # Cached code finds it by its name in this module.
    kind = globals()["_ElementType"] = type("_ElementType", (types.Type,), {"__module__": __name__})

    @extending.register_model(kind)
    class ElementModel(extending.models.PrimitiveModel):
        def __init__(self, manager: Any, element_type: Any) -> None:
            super().__init__(manager, element_type, bits)

    ring = kind("RingElement")

    def address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.make_array(signature.args[0])(context, builder, arguments[0])
        return builder.gep(builder.bitcast(vector.data, bits.as_pointer()), [arguments[1]])

    def lift(_: Any, value: Any) -> Any:
        return ring(types.int64), lambda context, builder, signature, args: builder.sext(args[0], bits)

    def load(_: Any, vector: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(address(context, builder, signature, arguments), align=1)

        return ring(vector, types.intp), generate

    def store(_: Any, vector: Any, index: Any, element: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            builder.store(arguments[2], address(context, builder, signature, arguments), align=1)

        return types.void(vector, types.intp, ring), generate

    def define(instruction: str, *operators: Callable) -> None:
        @intrinsic
        def apply(_: Any, left: Any, right: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
                return getattr(builder, instruction)(*arguments)

            return ring(ring, ring), generate

        def choose(left, right):  # type: ignore[no-untyped-def]  # numba wants the lambda's exact signature
            return (lambda left, right: apply(left, right)) if left == right == ring else None

        for function in operators:
            extending.overload(function)(choose)

    define("add", operator.add, operator.iadd)
    define("sub", operator.sub, operator.isub)
    define("mul", operator.mul)
    return {function.__name__: intrinsic(function) for function in (lift, load, store)}


_intrinsic = compiled_as(lambda function: _intrinsics()[function.__name__])


@_intrinsic
def lift(value: int) -> int:
    """The element equal to a signed 64-bit integer."""
    return int(value)


@_intrinsic
def load(vector: np.ndarray, index: int) -> int:
    """Element `index` of a vector. Compiled code checks no bounds."""
    return int.from_bytes(vector[WORDS * index : WORDS * (index + 1)].tobytes(), "little")


@_intrinsic
def store(vector: np.ndarray, index: int, element: int) -> None:
    """Set element `index` of a vector. Compiled code checks no bounds."""
    words = (element % (1 << 64 * WORDS)).to_bytes(8 * WORDS, "little")
    vector[WORDS * index : WORDS * (index + 1)] = np.frombuffer(words, np.int64)
