"""Attributes that users state about themselves."""

from collections.abc import Sequence
from dataclasses import replace

from veilrec.data.dataset import Dataset
from veilrec.errors import SettingsError


def with_attributes(histories: Dataset, pairs: Sequence[str]) -> Dataset:
    """Gives every user each NAME=VALUE of `pairs`."""
    given = {}
    for pair in pairs:
        name, _, value = map(str.strip, pair.partition("="))
        if not (name and value):
            raise SettingsError(f"cannot read --attribute {pair!r}; write NAME=VALUE, such as gender=F")
        given[name] = (value,) * len(histories.users)
    return replace(histories, user_attributes=histories.user_attributes | given)
