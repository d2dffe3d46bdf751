"""Checks on what the server broadcasts, before anything is imported for it and before it meets a history.

A device takes only the queries that the pinned trainer and the audit send, in the types and sizes that they
use. Any other could crash or stall on some histories only, or let one user change another's part.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from veilrec.client import forms
from veilrec.client.forms import Form, exactly, number, optional, reals, several, text, whole
from veilrec.errors import RefusedError
from veilrec.evaluation.fairness import MAX_GROUPS
from veilrec.models.registry import trainer_name
from veilrec.privacy.query import Query, decode_query
from veilrec.protocol.federation import MAX_ITEM_GROUPS, Federation, ModelLimits, unpack_untrusted

Fields = dict[str, Any]
Forms = dict[str, Form]

SIMULATED_ONLY = {
    "veilrec.client.ranking:RerankedAudit",
    "veilrec.training.selection:Candidates",
    "veilrec.training.selection:UnlistedShare",
}

_GROUP_NAMES = several(text, 0, MAX_GROUPS)
_CAP = optional(number(1e-6, 1))


class Screen:
    def __init__(self, federation: Federation) -> None:
        training, self._items = federation.training, len(federation.items)
        self._options = options = federation.model_options
        self._most = ModelLimits.of(options, self._items)
        descends, in_silos = trainer_name(options) == "dp-sgd", federation.protocol.noise_at == "silo"
        has_adversary, rebalances = options.adversary_column is not None, training["rebalance"]
        counts_groups = has_adversary or rebalances or training["max_recgap"] is not None
        # Every other Query in the package has a line here: whether this federation sends it, and its forms.
        kinds: dict[str, tuple[bool, Callable[[Fields], Forms]]] = {
            "models.spectral.counts:ItemCounts": (True, self._counts),
            "models.spectral.counts:ItemPairs": (options.start == "spectral", self._pairs),
            "models.validation:Vote": (True, self._vote),
            "evaluation.query:AuditQuery": (True, self._audit),
            "privacy.groups:GroupSizes": (counts_groups, self._groups),
            "models.gradient.queries:GradientStep": (descends and not in_silos, self._step),
            "models.gradient.queries:SiloSteps": (descends and in_silos, self._silo_steps),
            "models.gradient.erasure:GroupMoments": (has_adversary, self._moments),
            "models.gradient.erasure:GroupCovariances": (has_adversary, self._moments),
            "training.mitigations:Weighted": (rebalances, self._weighted),
            "training.mitigations:WeightedInSilo": (
                rebalances and descends and in_silos,
                self._weighted_steps,
            ),
        }
        self.known = {f"veilrec.{kind}" for kind in kinds} | SIMULATED_ONLY
        self._kinds = {f"veilrec.{kind}": own for kind, (is_used, own) in kinds.items() if is_used}

    def decode(self, blob: bytes) -> Query:
        self._check_query(blob, lambda _: True)
        query = decode_query(blob)
        try:
            _ = query.shape
        except ValueError as error:
            raise RefusedError("the query asks for a sum of no possible shape") from error
        return query

    def check_model(self, state: Any) -> bool:
        """Raises, or is true, so that it serves as a form."""
        kind = state.get("kind") if type(state) is dict else None
        if not text(kind) or kind not in ("popularity", "mf", self._options.model):
            raise RefusedError("the model is not of a kind that this federation trains")
        own: Forms = {"kind": text, "popularity": reals(self._items), "head": self._head}
        head = _size(state.get("head"))
        if kind == "mf":
            matrix = reals(head, min(_size(state.get("factors"), 1), self._most.rank))
            own |= {"encoder": matrix, "factors": matrix, "bias": reals(head)}
        elif kind == "mult-vae":
            own |= self._vae(state, head)
        forms.require(state, "the model", own)
        return True

    def _check_query(self, blob: bytes, may_be: Callable[[str], bool]) -> bool:
        values = unpack_untrusted(blob)
        kind, fields = values.get("kind"), values.get("fields")
        if type(kind) is not str or kind not in self.known:
            raise RefusedError("the query is not of a kind that this version of veilrec knows")
        if kind not in self._kinds or not may_be(kind) or type(fields) is not dict:
            raise RefusedError("the query is not of a kind that this federation's trainer or audit sends")
        forms.require(fields, "the query", self._kinds[kind](fields))
        return True

    def _head(self, head: Any) -> bool:
        return (
            forms.array((np.int32, np.int64), range(self._most.head + 1))(head)
            and ((head >= 0) & (head < self._items)).all()
            and len(np.unique(head)) == len(head)
        )

    def _vae(self, state: Fields, head: int) -> Forms:
        rank = min(_size(_at(state, "decoder", 0, 0)), self._most.rank)
        widths = [head, *self._options.hidden, rank]
        encoder, decoder = (
            [forms.in_order(reals(inputs, outputs), reals(outputs)) for inputs, outputs in pairwise(own)]
            for own in (widths, widths[::-1])
        )
        most = len(self._options.adversary_groups)
        return {
            "encoder": forms.in_order(*encoder),
            "decoder": forms.in_order(*decoder),
            "column": optional(exactly(self._options.adversary_column)),
            "groups": several(text, 0, most),
            "group_layers": lambda layers: forms.in_order(*[encoder[-1]] * len(state["groups"]))(layers),
        }

    def _counts(self, fields: Fields) -> Forms:
        return {"items": whole(self._items, self._items), "ceiling": number(1e-6, 1), "capped": forms.flag}

    def _pairs(self, fields: Fields) -> Forms:
        rank = min(_size(fields.get("boosts")), self._most.rank)
        directions = reals(_size(fields.get("head")), rank)
        return {"head": self._head, "directions": directions, "boosts": reals(rank), "cap": _CAP}

    def _vote(self, fields: Fields) -> Forms:
        return {"earlier": several(self.check_model, 1, self._most.fits), "latest": self.check_model}

    def _audit(self, fields: Fields) -> Forms:
        # It imports polars, which a device that only trains need not hold in memory.
        from veilrec.evaluation.plan import AuditPlan

        items, groups, share = self._items, range(MAX_ITEM_GROUPS + 1), number(0, 1)
        risk = {"scores": reals(items), "scored": forms.mask(items), "unknown": share, "rule": text}

        def providers(value: Any) -> bool:
            names = len(fields["plan"]["provider_names"])
            return forms.mask(items, names)(value) or (not names and forms.mask(0, 0)(value))

        def thresholds(value: Any) -> bool:
            asked = fields["plan"]
            if value is None:
                return asked["risk"] is not None
            return reals(len(asked["alphas"]), len(asked["group_names"]) + 1)(value)

        plan: Forms = {
            "popularity": reals(items),
            "top": whole(1, AuditPlan.top),
            "group": optional(text),
            "group_names": _GROUP_NAMES,
            "risk": optional(forms.record("the risk", risk)),
            "alphas": several(share, 1, 2),
            "genres": optional(forms.mask(items, groups)),
            "provider": optional(text),
            "provider_names": several(text, 0, MAX_ITEM_GROUPS),
            "providers": providers,
            "brief": forms.flag,
        }
        return {
            "model": self.check_model,
            "plan": forms.record("the audit", plan),
            "thresholds": thresholds,
        }

    def _groups(self, fields: Fields) -> Forms:
        return {"column": text, "names": _GROUP_NAMES}

    def _moments(self, fields: Fields) -> Forms:
        rank = _size(_at(fields, "model", "decoder", 0, 0))
        return self._groups(fields) | {"model": self.check_model, "rank": whole(max(1, rank), rank)}

    def _gradients(self, fields: Fields) -> Forms:
        # It imports torch, which only a device whose pinned trainer takes gradients may reach.
        from veilrec.models.gradient.objective import Objective

        options = self._options
        pinned = ("apr", "popularity_penalty", "adversary_column", "device")
        objective: Forms = {name: exactly(getattr(options, name)) for name in pinned} | {
            "loss": exactly("multinomial" if options.model == "mult-vae" else options.loss),
            "head": lambda head: self._head(head) and len(head) > 0,
            "log_popularity": reals(_size(_at(fields, "objective", "head"))),
            "rank": whole(1, self._most.rank),
            "input_dropout": number(0, 1),
            "hidden": forms.in_order(*(whole(width, width) for width in options.hidden)),
            "beta": number(0, options.beta),
            "adversary_groups": several(
                text, 2 * bool(options.adversary_column), len(options.adversary_groups)
            ),
            "reversal": number(0, 1e6),
        }

        def parameters(weights: Any) -> bool:
            asked = Objective(**fields["objective"])
            blank = asked.turned(asked.blank_network().state_dict())
            return forms.record("the network", {name: reals(*own.shape) for name, own in blank.items()})(
                weights
            )

        def gains(value: Any) -> bool:
            return (
                type(value) is dict
                and value.keys() <= fields["parameters"].keys()
                and several(number(1e-6, 1e6), 1, len(value))(list(value.values()))
            )

        return {
            "objective": forms.record("the objective", objective),
            "parameters": parameters,
            "gains": gains,
            "clip": number(0, 1e30),
        }

    def _step(self, fields: Fields) -> Forms:
        return self._gradients(fields) | {"cap": _CAP}

    def _sampling(self) -> Forms:
        steps = self._options.local_steps
        return {"sampling_rate": exactly(self._options.sampling_rate), "steps": whole(steps, steps)}

    def _silo_steps(self, fields: Fields) -> Forms:
        own = {"step_size": number(0, 1e6), "unit": number(1e-6, 1e15)}
        return self._gradients(fields) | self._sampling() | own

    def _weighted(self, fields: Fields, *, trains: bool = False) -> Forms:
        def may_be(kind: str) -> bool:
            return ":Weighted" not in kind and kind.endswith(":SiloSteps") == trains

        def inner(blob: Any) -> bool:
            return forms.array((np.uint8,), range(1 << 31))(blob) and self._check_query(
                blob.tobytes(), may_be
            )

        def by_group(weights: Any) -> bool:
            return reals(len(fields["names"]) + 1)(weights)

        return {"inner": inner, "group": text, "names": _GROUP_NAMES, "by_group": by_group}

    def _weighted_steps(self, fields: Fields) -> Forms:
        return self._weighted(fields, trains=True) | self._sampling()


def _at(values: Any, *path: str | int) -> Any:
    """A value from which sizes follow, or None. It is not checked yet, and its own form will see to that."""
    try:
        for step in path:
            values = values[step]
    except (LookupError, TypeError):
        return None
    return values


def _size(value: Any, axis: int = 0) -> int:
    return value.shape[axis] if isinstance(value, np.ndarray) and value.ndim > axis else 0
