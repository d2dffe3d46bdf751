"""Who is enrolled, as the server or a helper knows it: the operator's list, and the devices that joined."""

import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from veilrec.errors import RefusedError, SettingsError, StorageError
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.joining import FIRST_OWN_ID, check_record
from veilrec.protocol.keys import Enrolled, client_sizes
from veilrec.protocol.options import MAX_CLIENTS

_SCHEMA = """
CREATE TABLE IF NOT EXISTS members (
    first INTEGER PRIMARY KEY, key BLOB UNIQUE, token TEXT UNIQUE, record BLOB
);
CREATE TABLE IF NOT EXISTS revoked (name TEXT PRIMARY KEY);
"""


def database(path: Path, schema: str) -> sqlite3.Connection:
    """A transaction is on disk when it ends. The caller lets one thread use the connection at a time."""
    path.touch(0o600)
    try:
        connection = sqlite3.connect(path, check_same_thread=False)
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > 1:
            raise StorageError(f"{path} has format {version}; this veilrec reads format 1, so upgrade it")
        connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {schema}")
        if not version:
            connection.execute("PRAGMA user_version = 1")
    except sqlite3.Error as error:
        raise StorageError(f"{path} cannot be used: {error}") from error
    return connection


class Holder(NamedTuple):
    """A node, which holds `users` users from the client id `first` on."""

    first: int
    users: int
    signing_key: bytes


class Members(Mapping[int, bytes]):
    """Each active client's signing key. It follows what other processes change."""

    def __init__(self, folder: PartyFolder) -> None:
        self._folder, self._lock = folder, threading.RLock()
        self._store = database(folder.path / "members.sqlite", _SCHEMA)
        self._read: tuple[Enrolled, int] | None = None
        self._nodes: dict[bytes, Holder] = {}
        self._clients: dict[int, Holder] = {}
        self._revoked: set[str] = set()
        self._users = self.everyone = 0
        """How many nodes were ever enrolled."""

    def node(self, signing_key: bytes) -> Holder | None:
        with self._lock:
            self._refresh()
            return self._nodes.get(signing_key)

    def nodes(self) -> list[Holder]:
        with self._lock:
            self._refresh()
            return list(self._nodes.values())

    def clients_of(self, node: Holder) -> dict[int, int]:
        return client_sizes(node.first, node.users, silos=self._folder.federation.protocol.silos)

    def payers(self, clients: Collection[int]) -> set[int]:
        """With every other client of their nodes, since any user of a host can be behind any of its ids."""
        with self._lock:
            self._refresh()
            nodes = {self._clients[client] for client in clients if client in self._clients}
        return {*clients, *(client for node in nodes for client in self.clients_of(node))}

    def __getitem__(self, client: int) -> bytes:
        with self._lock:
            self._refresh()
            return self._clients[client].signing_key

    def __iter__(self) -> Iterator[int]:
        with self._lock:
            self._refresh()
            return iter(list(self._clients))

    def __len__(self) -> int:
        with self._lock:
            self._refresh()
            return len(self._clients)

    def admit(self, *records: bytes, skipping: bool = False) -> None:
        """Enrol devices, or take their new keys. A refusal is raised, or with `skipping` leaves one out."""
        with self._lock:
            self._refresh()
            try:
                with self._store:
                    for record in records:
                        with suppress(*[RefusedError] * skipping):
                            self._admit(record)
            except sqlite3.Error:
                self._read = None
                raise

    def records(self, clients: Iterable[int]) -> dict[int, bytes]:
        """What shows a helper that these clients are enrolled, for those who made their own keys."""
        with self._lock:
            firsts = {client: self._clients[client].first for client in clients if client in self._clients}
            query = "SELECT record FROM members WHERE first = ?"
            rows = {
                client: self._store.execute(query, [first]).fetchone() for client, first in firsts.items()
            }
        return {client: row[0] for client, row in rows.items() if row}

    def revoke(self, names: Iterable[str]) -> None:
        """A device's id or token shuts that device out. An invitation's name ends all joining with it."""
        with self._lock, self._store:
            for name in names:
                is_known = self._store.execute("SELECT 1 FROM members WHERE first = ?", [name]).fetchone()
                if not (
                    name.startswith(("token-", "invitation-")) or (is_known and int(name) >= FIRST_OWN_ID)
                ):
                    raise SettingsError(
                        f"{name!r} is not the id of a device that joined, or the name of a token"
                    )
                self._store.execute("INSERT OR IGNORE INTO revoked VALUES (?)", [name.partition(".")[0]])
            self._read = None

    def _admit(self, record: bytes) -> None:
        member = check_record(record, self._folder.federation)
        if self._revoked & {str(member.first), member.token}:
            raise RefusedError("it is revoked")
        known = self._clients.get(member.first)
        if known and known.signing_key == member.signing_key:
            return
        if member.signing_key in self._nodes:
            raise RefusedError("its key is another device's")
        if known and (known.first != member.first or known.signing_key not in member.earlier):
            raise RefusedError("its id belongs to other keys")
        if not known and (member.first < FIRST_OWN_ID or member.invitation in self._revoked):
            raise RefusedError("its enrolment or its invitation is revoked")
        if not known and (
            len(self._clients) >= MAX_CLIENTS or self._folder.federation.delta * (self._users + 1) >= 1
        ):
            raise RefusedError("the federation has as many users as its delta allows")
        try:
            self._store.execute(
                "INSERT INTO members VALUES (?1, ?2, ?3, ?4) "
                "ON CONFLICT (first) DO UPDATE SET key = ?2, record = ?4",
                [member.first, member.signing_key, member.token or None, record],
            )
        except sqlite3.IntegrityError as error:
            raise RefusedError("its token has been used") from error
        if known:
            self._users -= self._nodes.pop(known.signing_key).users
        self.everyone += not known
        self._add(Holder(member.first, known.users if known else 1, member.signing_key))

    def _add(self, node: Holder) -> None:
        self._nodes[node.signing_key] = node
        self._clients |= dict.fromkeys(self.clients_of(node), node)
        self._users += node.users

    def _refresh(self) -> None:
        enrolled, (version,) = self._folder.enrolment(), self._store.execute("PRAGMA data_version").fetchone()
        if self._read and self._read[0] is enrolled and self._read[1] == version:
            return
        self._nodes, self._clients, self._users = {}, {}, 0
        self._revoked = {name for (name,) in self._store.execute("SELECT name FROM revoked")}
        rows = self._store.execute("SELECT first, key, token FROM members").fetchall()
        keys, joined = {first: key for first, key, _ in rows}, [row for row in rows if row[0] >= FIRST_OWN_ID]
        for node in enrolled.nodes:
            if not node.revoked:
                self._add(Holder(node.first, node.users, keys.get(node.first, node.signing_key)))
        for first, key, token in joined:
            if not self._revoked & {str(first), token}:
                self._add(Holder(first, 1, key))
        self._read, self.everyone = (enrolled, version), len(enrolled.nodes) + len(joined)
