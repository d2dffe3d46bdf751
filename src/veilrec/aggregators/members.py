"""Who is enrolled, as the server or a helper knows it."""

import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.keys import Enrolled, Node, client_sizes


def database(path: Path, schema: str) -> sqlite3.Connection:
    """A transaction is on disk when it ends. The caller lets one thread use the connection at a time."""
    path.touch(0o600)
    connection = sqlite3.connect(path, check_same_thread=False)
    connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {schema}")
    return connection


class Members(Mapping[int, bytes]):
    """Each active client's signing key."""

    def __init__(self, folder: PartyFolder) -> None:
        self._folder = folder
        self._listed: tuple[Enrolled, dict[bytes, Node]] | None = None

    def node(self, signing_key: bytes) -> Node | None:
        enrolled = self._folder.enrolment()
        if self._listed is None or self._listed[0] is not enrolled:
            self._listed = enrolled, {node.signing_key: node for node in enrolled.active.values()}
        return self._listed[1].get(signing_key)

    def nodes(self) -> list[Node]:
        return list(self._folder.enrolment().active.values())

    def clients_of(self, node: Node) -> dict[int, int]:
        return client_sizes(node.first, node.users, silos=self._folder.federation.protocol.silos)

    def __getitem__(self, client: int) -> bytes:
        return self._folder.enrolment().signing_keys[client]

    def __iter__(self) -> Iterator[int]:
        return iter(self._folder.enrolment().signing_keys)

    def __len__(self) -> int:
        return len(self._folder.enrolment().signing_keys)
