"""Errors that a user can act on. The command prints each as one line, with no traceback."""

import sys
from importlib.util import find_spec

from veilrec.screen import visible

# The modules that each extra in pyproject.toml brings.
EXTRAS = {
    "torch": ("torch", "opacus"),
    "ckks": ("tenseal", "zstandard"),
    "ray": ("ray",),
    "plots": ("matplotlib",),
    "references": ("implicit", "sklearn"),
    "embed": ("torch", "transformers", "PIL"),
}


class VeilrecError(Exception):
    """Base of every error raised on purpose."""

    def __str__(self) -> str:
        return visible(super().__str__())


class DataError(VeilrecError):
    """An input file or table cannot be used."""


class SettingsError(VeilrecError):
    """A setting, or a combination of settings, cannot work."""


class StorageError(VeilrecError):
    """A stored run, ledger or key is missing, damaged or in the way."""


class RefusedError(VeilrecError):
    """A party declines a round, because it would break a limit that the party enforces."""


class BudgetError(RefusedError):
    """A release would exceed the privacy budget."""


class ReportError(VeilrecError):
    """A client's report is malformed. Aggregators count it and carry on."""


class UnreachableError(VeilrecError):
    """Another party gave no usable answer. Nothing is decided, and the request can be repeated."""


def require_extra(extra: str, why: str) -> None:
    """Refuses `why`, such as "--trainer gradient", unless `extra` is installed. Imports nothing."""
    if not all(find_spec(module) for module in EXTRAS[extra]):
        # Another environment's pip would not find veilrec installed, and would look for it in the index.
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        raise SettingsError(f'{why} needs the {extra} extra: {python} -m pip install "veilrec[{extra}]"')
