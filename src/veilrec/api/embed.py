"""A device inside an app."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from veilrec.client.options import RecommendOptions
from veilrec.data.options import DataOptions
from veilrec.errors import SettingsError
from veilrec.options import parse

if TYPE_CHECKING:
    import polars as pl

    from veilrec.api import keywords
    from veilrec.client.node import Participant, Synced
    from veilrec.client.store import Store
    from veilrec.protocol.folder import PartyFolder
    from veilrec.server.status import Status

Names = str | list[str] | tuple[str, ...]


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))


class Device:
    """One user's history, lists and part in a federation, all kept in `folder`.

    Only `join` and `sync` use the network, and no call waits for a round. Any thread may call it, also while
    a sync is under way. Each call imports only what it runs.

    Args:
        folder: One that `join` or `veilrec deploy enrol` made.
        server: HOST:PORT, or the https URL of a reverse proxy, in place of the invitation's.
        proxy: The URL of an HTTP proxy. None is taken from the environment.

    Example:
        >>> device = veilrec.Device.join("state", "invitation.json")
        >>> device.add(["17", "42"])
        >>> device.sync_in_background()
        >>> device.recommend(top=5)
    """

    def __init__(self, folder: str | Path, *, server: str | None = None, proxy: str | None = None) -> None:
        from veilrec.client.store import Store

        self.folder, self._route = Path(folder), (server, proxy)
        self._opened = Store(self._home())

    @classmethod
    def join(
        cls,
        folder: str | Path,
        invitation: str | Path,
        *,
        token: str | None = None,
        identity: bytes | None = None,
        server: str | None = None,
        proxy: str | None = None,
    ) -> Self:
        """Make keys in `folder` and enrol. Call it at each start: once that is done, it needs no network.

        Args:
            invitation: The file from `veilrec deploy invite`.
            token: This device's own, if the invitation needs one.
            identity: What `identity()` gave before a reinstall. The device keeps its id, and its budget
                counts as spent. Without it a reinstall is a new device, whose budget adds to the old one's.
        """
        from veilrec.client.node import join

        join(Path(folder), Path(invitation), server, proxy, token=token, identity=identity)
        return cls(folder, server=server, proxy=proxy)

    def identity(self) -> bytes:
        """A secret to keep where it outlasts a reinstall, such as a keychain, and to give to `join`."""
        from veilrec.protocol.joining import identity

        return identity(self._home())

    def add(
        self,
        items: Names = (),
        *,
        times: Sequence[float | datetime] | None = None,
        history: str | Path | None = None,
        attributes: Names = (),
        **options: Unpack[keywords.History],
    ) -> str:
        """Add to the history. Returns a line on what was read.

        Args:
            items: Ids of items that the user has liked. Those that the catalogue lacks are kept for later.
            times: When, for each item, as a datetime or in seconds since 1970. Default: now.
            history: A file of interactions, in place of `items`.
            attributes: The user's attributes, such as `"gender=F"`.
        """
        from veilrec.api import device

        file, reading = None if history is None else Path(history), parse(DataOptions, options)
        return device.add(self._store, file, listed(items), listed(attributes), reading, times)

    def recommend(self, **options: Unpack[keywords.DeviceLists]) -> pl.DataFrame:
        """Each local user's list, from the last model. Raises `VeilrecError` until one has arrived."""
        from veilrec.api import device

        with (store := self._store).computing():
            return device.recommend(store, parse(RecommendOptions, options))

    def sync(self, *, defer: bool = False) -> Synced:
        """Connect once, fetch a newer model, report to the open round if the budget allows, and return.

        Raises `VeilrecError` if the server cannot be reached. The next call goes on where this one stopped.

        Args:
            defer: Make the report now and send it at the next sync, so that no timing depends on the work.
        """
        return self._participant.sync(*self._route, defer=defer)

    def sync_in_background(self, *, defer: bool = False) -> Future[Synced]:
        """`sync` on a thread of its own. Returns at once, and several calls take turns."""
        return self._thread.submit(self.sync, defer=defer)

    def status(self) -> Status:
        """The budget spent and its unit, what is stored, and whether there is a model."""
        from veilrec.server.status import status

        return status(self._home())

    def export(self) -> pl.DataFrame:
        """The history, one row for each interaction, with its user's attributes."""
        from veilrec.api import device

        return device.export(self._store.dataset(everything=True))

    def erase(self, *, user: str | None = None, everything: bool = False) -> None:
        """Delete the history and attributes of one `user`, or `everything`, for good. The ledger is kept."""
        if everything == (user is not None):
            raise SettingsError("say what to erase: --all (everything=True), or --user with one user's id")
        self._store.erase(user)
        # It holds the history that it last read.
        vars(self).pop("_participant", None)

    def withdraw(self) -> None:
        """Stop taking part. No further report is sent, and `sync` is refused."""
        self._store.withdraw()

    def rejoin(self) -> None:
        """Undo `withdraw`, with the ledger as it was."""
        self._store.rejoin()

    def _home(self) -> PartyFolder:
        from veilrec.protocol.folder import PartyFolder

        return PartyFolder(self.folder, "client")

    @property
    def _store(self) -> Store:
        """With any catalogue that a sync has brought."""
        from veilrec.protocol.updates import Terms

        self._opened.home.take(Terms())
        return self._opened

    @functools.cached_property
    def _participant(self) -> Participant:
        """Each holds the catalogue, and one for each sync would pile up until they are collected."""
        from veilrec.client.node import Participant

        return Participant(self._home())

    @functools.cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "veilrec-sync")
