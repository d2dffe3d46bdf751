"""Who may take part. The server and each helper keep a copy, and go by their own."""

from functools import cached_property
from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, model_validator

from veilrec.federation.documents import Document
from veilrec.federation.options import MAX_CLIENTS, MAX_USERS_EACH

ENROLMENT = "enrolment.json"
NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"

ClientId = Annotated[int, Field(ge=0, lt=1 << 48)]


def client_sizes(first: int, users: int, *, silos: bool) -> dict[int, int]:
    """A node's clients, and the users that each holds."""
    return {first: users} if silos else dict.fromkeys(range(first, first + users), 1)


class Node(Document):
    """It owns the `users` client ids from `first` on. They are never given to another node."""

    name: Annotated[str, Field(pattern=NAME)]
    first: ClientId
    users: Annotated[int, Field(ge=1, le=MAX_USERS_EACH)]
    node_key: bytes
    signing_key: Annotated[bytes, Field(min_length=32, max_length=32)]
    revoked: bool = False


class Enrolled(Document):
    migrations = (lambda fields: fields | {"federation": None},)

    federation: str | None
    """Its fingerprint, which format 1 did not have."""
    silos: bool
    nodes: tuple[Node, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        nodes = self.nodes
        if any(before.first + before.users > after.first for before, after in pairwise(nodes)):
            raise ValueError("two nodes have the same client id")
        if not len(nodes) == len({node.name for node in nodes}) == len({node.node_key for node in nodes}):
            raise ValueError("two nodes have the same name or key")
        if self.clients > MAX_CLIENTS:
            raise ValueError(f"it has over {MAX_CLIENTS:,} clients")
        return self

    @property
    def clients(self) -> int:
        return len(self.active) if self.silos else sum(node.users for node in self.active.values())

    @cached_property
    def active(self) -> dict[bytes, Node]:
        """The nodes that are not revoked, by the key with which they connect."""
        return {node.node_key: node for node in self.nodes if not node.revoked}

    @cached_property
    def signing_keys(self) -> dict[int, bytes]:
        return {client: node.signing_key for node in self.active.values() for client in self.clients_of(node)}

    def clients_of(self, node: Node) -> dict[int, int]:
        return client_sizes(node.first, node.users, silos=self.silos)
