"""Signed changes to a federation. Each names the one before it, back to the federation file."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, ValidationError

from veilrec.errors import RefusedError
from veilrec.protocol.federation import Federation, protocol_keys
from veilrec.protocol.keys import Card, Document

_LABEL = b"veilrec update"


class CatalogueChange(Document):
    """Positions never move, so that older models and stored sums still fit."""

    added: tuple[str, ...] = ()
    attributes: dict[str, dict[NonNegativeInt, str]] = Field(default_factory=dict)
    """The values that differ, by column and position."""
    retired: tuple[NonNegativeInt, ...] = ()
    returned: tuple[NonNegativeInt, ...] = ()
    max_message_bytes: int


class KeyChange(Document):
    server: Card
    aggregators: tuple[Card, ...]
    verify_keys: tuple[bytes, ...]


class Change(Document):
    """No kind of change has a field for the budget, the protocol or the trainer."""

    previous: str
    what: CatalogueChange | KeyChange


class Update(Document):
    text: str
    """The change, exactly as it was signed."""
    signatures: dict[int, bytes] = Field(default_factory=dict)
    """By the signer's place: 0 for the server, and then its aggregators."""

    @classmethod
    def of(cls, federation: Federation, what: CatalogueChange | KeyChange) -> Self:
        return cls(text=Change(previous=federation.head, what=what).model_dump_json())

    @cached_property
    def change(self) -> Change:
        return Change.parse(self.text)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def message(self) -> bytes:
        return _LABEL + bytes.fromhex(self.digest)

    def signed(self, place: int, signature: bytes) -> Self:
        return type(self)(text=self.text, signatures=self.signatures | {place: signature})

    def missing(self, parties: Sequence[Card]) -> list[Card]:
        """Those who must still sign: the server for a catalogue, and all of `parties` for keys."""
        needed = parties if isinstance(self.change.what, KeyChange) else parties[:1]
        return [
            card
            for place, card in enumerate(needed)
            if not card.has_signed(self.message, self.signatures.get(place, b""))
        ]


class Terms(Document):
    """How terms travel. They vouch for themselves, so anyone may carry them."""

    federation: str | None = None
    """The federation file, for a party that has none yet."""
    since: Annotated[int, Field(ge=0)] = 0
    updates: tuple[Update, ...] = ()


class Chain(Document):
    """What a party has taken."""

    updates: tuple[Update, ...] = ()
    vouched: tuple[str, ...] = ()
    """Digests that its owner has trusted by name. The updates up to them need no signatures."""

    def extended(self, terms: Terms, vouched: str | None = None) -> "Chain":
        """Older terms change nothing, and a party never leaves the updates that it has."""
        if terms.since > len(self.updates):
            raise RefusedError(f"the updates start after version {terms.since}, which this party lacks")
        known = self.updates[terms.since :]
        for version, (own, given) in enumerate(zip(known, terms.updates, strict=False), terms.since + 1):
            if own.text != given.text:
                raise RefusedError(
                    f"this party has another version {version}; a server that has lost updates "
                    "takes them from any party's updates.json, with `veilrec deploy accept`"
                )
        new = terms.updates[len(known) :]
        # A folder can come from the server's operator, and must not vouch for an update that is yet to come.
        kept = tuple(own.digest for own in self.updates if own.digest in self.vouched)
        return Chain(updates=self.updates + new, vouched=kept + ((vouched,) if new and vouched else ()))

    def applied_to(self, first: Federation) -> Federation:
        """The terms after every update. `first` is the federation file."""
        if not self.updates:
            return first
        trusted = max((at for at, own in enumerate(self.updates, 1) if own.digest in self.vouched), default=0)
        fields: dict[str, Any] = {name: getattr(first, name) for name in Federation.model_fields}
        items, columns = list(first.items), {name: list(own) for name, own in first.item_attributes.items()}
        head, retired = first.head, set[int]()
        for version, update in enumerate(self.updates, 1):
            parties, what = (fields["server"], *fields["aggregators"]), update.change.what
            if update.change.previous != head:
                raise RefusedError(
                    f"version {version} does not follow this federation's version {version - 1}"
                )
            if missing := update.missing(parties):
                if version > trusted:
                    raise RefusedError(
                        f"version {version} lacks the signature of {missing[0].address}; if that party was "
                        "lost, this one's owner must agree, with a new invitation or with `accept --lost`"
                    )
                fields["unsigned"] += (version,)
            if isinstance(what, KeyChange):
                if len(what.aggregators) != len(first.aggregators):
                    raise RefusedError(f"version {version} changes the number of aggregators")
                fields |= dict(what) | {"former": fields["former"] + parties, "keyed_at": head}
            else:
                _change_catalogue(items, columns, what)
                retired = retired.difference(what.returned).union(what.retired)
                fields["max_message_bytes"] = what.max_message_bytes
            head = update.digest
        keys = protocol_keys(first.protocol.aggregation, fields["aggregators"])
        fields["protocol"] = first.protocol.model_copy(update=keys | {"federation": head})
        fields |= {"items": items, "item_attributes": columns, "retired": sorted(retired)}
        try:
            return Federation.model_validate(fields | {"version": len(self.updates)})
        except ValidationError as error:
            raise RefusedError(f"the updates give impossible terms: {error.errors()[0]['msg']}") from error


def _change_catalogue(items: list[str], columns: dict[str, list[str]], change: CatalogueChange) -> None:
    items += change.added
    for name in dict.fromkeys([*columns, *change.attributes]):
        column = columns.setdefault(name, [])
        column += [""] * (len(items) - len(column))
        for position, value in change.attributes.get(name, {}).items():
            if position >= len(items):
                raise RefusedError("an update describes an item that the catalogue lacks")
            column[position] = value
