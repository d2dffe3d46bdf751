"""Who may take part. The server and each helper keep a copy, and go by their own."""

from functools import cached_property
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from veilrec.federation.documents import Document

ENROLMENT = "enrolment.json"
NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"


def client_sizes(first: int, users: int, *, silos: bool) -> dict[int, int]:
    """A node's clients, and the users that each holds."""
    return {first: users} if silos else dict.fromkeys(range(first, first + users), 1)


class Node(Document):
    """It owns the `users` client ids from `first` on. They are never given to another node."""

    name: Annotated[str, Field(pattern=NAME)]
    first: NonNegativeInt
    users: PositiveInt
    node_key: bytes
    signing_key: bytes
    revoked: bool = False


class Enrolled(Document):
    silos: bool
    nodes: tuple[Node, ...] = ()

    @cached_property
    def active(self) -> dict[bytes, Node]:
        """The nodes that are not revoked, by the key with which they connect."""
        return {node.node_key: node for node in self.nodes if not node.revoked}

    @cached_property
    def signing_keys(self) -> dict[int, bytes]:
        return {client: node.signing_key for node in self.active.values() for client in self.clients_of(node)}

    def clients_of(self, node: Node) -> dict[int, int]:
        return client_sizes(node.first, node.users, silos=self.silos)
