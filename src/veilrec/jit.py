"""Loops that numba compiles for many users, and that numpy runs as they are for one.

numba takes 90 MB and compiles for a while after installing, so a device for one user never imports it.
"""

import contextlib
import functools
import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)
_MOST_LANES = 1 << 14
_is_interpreting = ContextVar("is_interpreting", default=False)


class Kernel:
    """A function in two forms, each made at first use. A kernel calls another by its bare, global name."""

    def __init__(self, function: Any, compile_: Callable[[Any], Any]) -> None:
        self._function, self._compile = function, compile_

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not _is_interpreting.get():
            return self.compiled(*arguments, **keywords)
        # Compiled integers wrap in silence.
        with np.errstate(all="ignore"):
            return self.interpreted(*arguments, **keywords)

    @functools.cached_property
    def compiled(self) -> Any:
        return self._compile(self._calling("compiled"))

    @functools.cached_property
    def interpreted(self) -> Any:
        return self._calling("interpreted")

    def _calling(self, form: str) -> Any:
        """A copy of the function, which finds other kernels in this form."""
        own = self._function
        names = {name: own.__globals__.get(name) for name in own.__code__.co_names}
        forms = {name: getattr(other, form) for name, other in names.items() if isinstance(other, Kernel)}
        return FunctionType(own.__code__, own.__globals__ | forms, None, own.__defaults__, own.__closure__)


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`numba.njit`, bare or with options."""
    if function is None:
        return functools.partial(kernel, **options)
    return Kernel(function, functools.partial(_compiled, **options))


def compiled_as(compile_: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a step of a kernel that numba gets in another form."""
    return lambda function: Kernel(function, compile_)


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """In this block and thread, kernels are not compiled."""
    token = _is_interpreting.set(True)
    try:
        yield
    finally:
        _is_interpreting.reset(token)


def is_interpreting() -> bool:
    return _is_interpreting.get()


@compiled_as(lambda _: range)
def lanes(*bounds: int) -> Iterator[np.ndarray]:
    """`range`, for a long loop whose steps write to different places. numpy takes many steps at once."""
    steps = range(*bounds)
    for first in steps[::_MOST_LANES]:
        yield np.arange(first, min(first + _MOST_LANES, steps.stop))


@compiled_as(lambda _: _compiled(lambda term: term))
def summed(term: Any) -> Any:
    """What the steps of a loop over `lanes` add to one total."""
    return term.sum()


def _compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Where no folder can hold a cache, each process compiles anew."""
    import numba

    compiled: Any = numba.njit(**options)(function)
    with contextlib.suppress(RuntimeError, OSError):
        compiled._cache = _cache_class()(function)
        # numba watches the kernel's own file alone, yet builds in the kernels and constants that it imports.
        compiled._cache._cache_file._source_stamp = _source_digest(function.__module__)
    return compiled


@functools.cache
def _cache_class() -> type:
    import numba.cpython.hashing  # noqa: F401  # it defines symbols that cached code may use
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys

    class Cache(FunctionCache):
        def load_overload(self, sig: Any, target_context: Any) -> Any:
            """numba would first import its whole compiler, which is of no use to cached code."""
            rtsys.initialize(target_context)
            with self._guard_against_spurious_io_errors():
                return self._load_overload(sig, target_context)

        def _guard_against_spurious_io_errors(self) -> Any:
            """A full disk, or another user's cache, costs only time."""
            return contextlib.suppress(OSError)

    return Cache


@functools.cache
def _source_digest(module: str) -> str:
    """Of the module, and of all that it imports from its own package, directly or not."""
    package, waiting, sources = module.partition(".")[0], [module], dict[str, str]()
    while waiting:
        name = waiting.pop()
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and name not in sources and name.partition(".")[0] == package:
            sources[name] = Path(file).read_text("utf-8")
            for origin, names in _IMPORT.findall(sources[name]):
                waiting += [origin, *(f"{origin}.{own}".lstrip(".") for own in re.findall(r"[\w.]+", names))]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()
