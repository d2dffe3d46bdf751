"""The decorator of every compiled loop, and the cache that spares compiling it again."""

import contextlib
import functools
import hashlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numba.cpython.hashing  # it defines symbols that cached code may use
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`numba.njit`, bare or with options. Where no folder can hold a cache, each process compiles anew."""
    if function is None:
        return functools.partial(kernel, **options)
    compiled: Any = numba.njit(**options)(function)
    with contextlib.suppress(RuntimeError, OSError):
        compiled._cache = _Cache(function)
    return compiled


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # numba watches the kernel's own file alone, yet builds in the kernels and constants that it imports.
        self._cache_file._source_stamp = _source_digest(function.__module__)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """numba would first import its whole compiler, which takes 40 MB and is of no use to cached code."""
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)

    def _guard_against_spurious_io_errors(self) -> Any:
        """A full disk, or another user's cache, costs only time."""
        return contextlib.suppress(OSError)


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
