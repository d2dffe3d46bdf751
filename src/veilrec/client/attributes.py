"""Attributes that users state about themselves."""

from collections.abc import Sequence
from dataclasses import replace

from veilrec.data.dataset import Dataset
from veilrec.errors import SettingsError


def with_attributes(histories: Dataset, pairs: Sequence[str]) -> Dataset:
    """Gives every user each NAME=VALUE of `pairs`."""
    if malformed := [pair for pair in pairs if not all(pair.partition("="))]:
        raise SettingsError(f"cannot read --attribute {malformed[0]!r}; write NAME=VALUE, such as gender=F")
    given = {
        name: (value,) * len(histories.users) for name, _, value in (pair.partition("=") for pair in pairs)
    }
    return replace(histories, user_attributes=histories.user_attributes | given)
