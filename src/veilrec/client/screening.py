"""Checks on what the server broadcasts, before anything is imported for it and before it meets a history.

A device takes only the queries that the pinned trainer and the audit send, in the types and sizes that their
fields declare. Any other could crash or stall on some histories only, or let one user change another's part.
"""

from typing import Any, Self

from veilrec.errors import RefusedError
from veilrec.models.registry import model_class, trainer_for
from veilrec.privacy.fields import Allowed, checked, checked_model
from veilrec.privacy.query import GroupSizes, Query, query_class, read_query
from veilrec.protocol.federation import MAX_ITEM_GROUPS, Federation, unpack_untrusted
from veilrec.training.options import TrainingSettings

# By name, since its module imports polars, which a device that only trains need not hold in memory.
_AUDIT = "audit.measures"


class Screen:
    def __init__(self, settings: TrainingSettings, items: int) -> None:
        trainer, self._rebalances = trainer_for(settings), settings.rebalance
        trainer.require_installed(settings)
        most, item_groups = trainer.limits(settings, items), range(MAX_ITEM_GROUPS + 1)
        self.queries = {_AUDIT, *trainer.queries(settings, settings.noise_at == "silo")}
        if settings.counts_groups:
            self.queries.add(GroupSizes.wire_name)
        limits = {
            "items": range(items, items + 1),
            "head": range(most.head + 1),
            "rank": range(most.rank + 1),
            "fits": range(1, most.fits + 1),
            "genres": item_groups,
            "providers": item_groups,
        }
        # Any trainer may fall back to popularity, or start from factors.
        models = {kind: model_class(kind) for kind in ("popularity", "mf", settings.model, *trainer.models)}
        self._allowed = Allowed(limits, settings.model_dump(mode="json"), models)

    @classmethod
    def of(cls, federation: Federation) -> Self:
        return cls(TrainingSettings.pinned_by(federation), len(federation.items))

    def decode(self, blob: bytes) -> Query:
        name, fields = read_query(blob, unpack_untrusted)
        if name not in self.queries:
            raise RefusedError("the query is not of a kind that this federation's trainer or audit sends")
        if "scope" in fields or ("group_weights" in fields and not self._rebalances):
            raise RefusedError("the query leaves out items or weighs groups, and this federation does not")
        kind = query_class(name)
        query = kind(**checked(kind, {"scope": None, "group_weights": None} | fields, self._allowed.afresh()))
        try:
            _ = query.shape
        except ValueError as error:
            raise RefusedError("the query asks for a sum of no possible shape") from error
        return query

    def check_model(self, state: Any) -> None:
        checked_model(state, self._allowed)
