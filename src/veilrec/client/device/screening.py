"""Checks on what the server broadcasts, before it meets a history.

Compiled code trusts the sizes that it is given. With false ones, it could crash on some histories only.
"""

import dataclasses

import numpy as np

from veilrec.data.dataset import binary_matrix
from veilrec.errors import RefusedError
from veilrec.models.base import Model
from veilrec.models.registry import restore
from veilrec.privacy.query import Query

# No deployed job sends the queries of these modules.
_SIMULATED = ("veilrec.simulations.", "veilrec.client.audit")


def check_model(model: Model, items: int) -> None:
    if model.popularity.shape != (items,) or len(model.head) + len(model.tail) != items:
        raise RefusedError("the model is not for this federation's catalogue")
    if model.head_scores(binary_matrix(np.zeros(1), np.ones(1), items)).shape != (1, len(model.head)):
        raise RefusedError("the model does not score its own items")


def check_query(query: Query, items: int) -> None:
    """Covers the models and the list length that a query carries, and any query that it wraps."""
    if type(query).__module__.startswith(_SIMULATED):
        raise RefusedError("the query is for simulations only")
    if isinstance(wrapped := getattr(query, "query", None), Query):
        check_query(wrapped, items)
    for field in dataclasses.fields(query):
        _check_value(getattr(query, field.name), items)


def _check_value(value: object, items: int) -> None:
    if isinstance(value, list | tuple):
        if len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], np.ndarray):
            raise RefusedError("the query spells a model as pairs, which would pass for a dict unchecked")
        for part in value:
            _check_value(part, items)
    elif isinstance(value, dict):
        if "popularity" in value and (np.shape(value["popularity"]) != (items,) or value.get("top", 1) < 1):
            raise RefusedError("the query is not for this federation's catalogue")
        if {"kind", "popularity"} <= value.keys():
            check_model(restore(value), items)
        for part in value.values():
            _check_value(part, items)
