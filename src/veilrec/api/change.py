"""Calls that change a federation or keep a party safe. They are part of `veilrec.deploy`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from veilrec.data.options import CatalogueOptions, table_reading
from veilrec.errors import RefusedError, SettingsError
from veilrec.options import parse

if TYPE_CHECKING:
    from veilrec.api import keywords
    from veilrec.protocol.folder import PartyFolder
    from veilrec.protocol.keys import Card

Folder = str | Path


def catalogue(
    folder: Folder,
    items: str | Path,
    *,
    risk: str | Path | None = None,
    abandon: bool = False,
    **options: Unpack[keywords.Catalogue],
) -> str:
    """As the stopped server, sign a new version of the catalogue. Returns a line on what changed.

    Args:
        items: The whole catalogue as it should be. Items that it lacks are retired.
        risk: Scores for its items, if the federation has any.
        abandon: Give up an unfinished job, which could not go on afterwards.
    """
    from veilrec.server import changes

    reading = table_reading(parse(CatalogueOptions, options))
    with _between_jobs(folder, abandon=abandon) as server:
        change = changes.change_catalogue(server, items, None if risk is None else str(risk), reading)
    if change is None:
        return f"The catalogue is already that of {items}."
    counts = (
        f"{len(change.added):,} added, {len(change.retired):,} retired, {len(change.returned):,} brought back"
    )
    return f"Items: {counts}. {changes.in_force(server)}"


def tokens(folder: Folder, count: int = 1) -> list[str]:
    """As the server, make tokens that each let one device join."""
    from veilrec.protocol import joining

    return joining.tokens(_open(folder, "server"), count)


def rotate(folder: Folder, *, address: str | None = None) -> Path | None:
    """Make new keys. A device's are in force at once. A helper or key holder gets a card, for `propose`."""
    from veilrec.protocol.joining import rotate_device
    from veilrec.server.changes import next_card

    party = _open(folder)
    if party.role == "server":
        raise SettingsError("the server's keys change with `veilrec deploy propose`")
    if party.role != "client":
        return next_card(party, address)
    if address:
        raise SettingsError("a device has no --address")
    with party.alone():
        rotate_device(party)
    return None


def propose(
    folder: Folder,
    out: str | Path,
    *,
    card: str | Path | None = None,
    replaces: str | None = None,
    address: str | None = None,
    abandon: bool = False,
) -> str:
    """As the stopped server, propose new keys for itself, and for one aggregator. Returns what to do next.

    Args:
        out: The file that each aggregator then accepts.
        card: An aggregator's new card, from `rotate` or `keys`.
        replaces: The address of the aggregator whose place it takes, if that is not plain.
        address: A new address for the server.
        abandon: Give up an unfinished job, which could not go on afterwards.
    """
    from veilrec.server import changes

    with _between_jobs(folder, abandon=abandon) as server:
        return changes.propose(server, Path(out), _card(card), replaces, address)


def accept(
    folder: Folder, file: str | Path, *, successor: str | Path | None = None, lost: bool = False
) -> str:
    """As any stopped party, sign a proposal, and take it once all have signed. Returns what to do next.

    Args:
        file: A proposal, which is signed in place, or another party's `updates.json`.
        successor: The card to which this aggregator hands its place, as its owner gave it.
        lost: Take the file without the signatures that it lacks, and so trust every key that it names.
    """
    from veilrec.server import changes

    if changes.is_newcomer(Path(folder)):
        return changes.accept_as_newcomer(Path(folder), Path(file), lost=lost)
    party = _open(folder)
    with party.alone():
        return changes.accept(party, Path(file), _card(successor), lost=lost)


def backup(folder: Folder, out: str | Path) -> None:
    """Write a copy of any party's folder that is safe to restore at any age. Keep it secret."""
    from veilrec.server import backups

    backups.backup(_open(folder), Path(out))


def restore(folder: Folder, file: str | Path | None = None) -> str:
    """Unpack a backup into a new folder. Returns what to do next.

    Without `file`, make safe a folder that has come back by other means, such as a disk's snapshot.
    """
    from veilrec.server import backups

    return backups.restore(Path(folder), None if file is None else Path(file))


def _open(folder: Folder, *roles: str) -> PartyFolder:
    from veilrec.protocol.folder import PartyFolder

    return PartyFolder(Path(folder), *roles)


def _card(path: str | Path | None) -> Card | None:
    from veilrec.protocol.keys import Card

    return None if path is None else Card.read(Path(path))


@contextmanager
def _between_jobs(folder: Folder, *, abandon: bool) -> Iterator[PartyFolder]:
    from veilrec.server.jobs import unfinished

    server = _open(folder, "server")
    with server.alone():
        if (job := unfinished(server)) and not (abandon or server.is_restored):
            raise RefusedError(f"{job} is unfinished, and could not go on; finish it, or pass --abandon")
        yield server
