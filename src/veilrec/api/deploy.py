"""A real federation: one call for each `veilrec deploy` command, with that command's options as keywords.

`folder` is the party's own, except in `init`, `enrol` and `revoke`, which take the whole federation's.
A call imports only what its party runs.

Example:
    >>> veilrec.deploy.init("shop", "items.csv", devices=10, epsilon=4)
    >>> veilrec.deploy.add("shop/device-1", items=["17", "42"])
    >>> run = veilrec.deploy.server("shop/server", "run")  # while `helper` and each `client` run
    >>> veilrec.deploy.recommend("shop/device-1", top=5)
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Unpack, cast

from veilrec.api.change import accept as accept
from veilrec.api.change import backup as backup
from veilrec.api.change import catalogue as catalogue
from veilrec.api.change import propose as propose
from veilrec.api.change import restore as restore
from veilrec.api.change import rotate as rotate
from veilrec.api.change import tokens as tokens
from veilrec.api.embed import Device, Names, listed
from veilrec.errors import SettingsError, StorageError
from veilrec.options import parse
from veilrec.protocol.options import JobOptions, is_url
from veilrec.server.options import AuditJob, FoundingSettings

if TYPE_CHECKING:
    import polars as pl

    from veilrec.api import keywords, results
    from veilrec.client.node import Synced
    from veilrec.protocol.folder import PartyFolder
    from veilrec.server.status import Status
    from veilrec.training.run import Run

Folder = str | Path


def init(
    folder: Folder,
    items: str | Path,
    *,
    config: str | Path | None = None,
    **settings: Unpack[keywords.Founding],
) -> str:
    """Make the federation file and each party's folder. Returns the fingerprint and notes, as text.

    Args:
        items: The public catalogue: a table with one row for each item.
        config: A TOML file of settings, which may hold a plugin's own. Keywords win over it.
    """
    from veilrec.server import founding

    founding.create_federation(Path(folder), items, parse(FoundingSettings, settings, config))
    return founding.summary(Path(folder))


def keys(folder: Folder, address: str) -> Path:
    """Make the keys of a helper or key holder at `address` (HOST:PORT). Returns its card, for `init`."""
    from veilrec.protocol.keys import CARD, new_aggregator

    new_aggregator(Path(folder), address)
    return Path(folder, CARD)


def enrol(folder: Folder, names: Names, *, users: int = 1) -> Path:
    """Make a folder for each new node, with room for `users`. Returns the enrolment file."""
    from veilrec.server import founding

    return founding.enrol(Path(folder), listed(names), users)


def revoke(folder: Folder, names: Names) -> Path | None:
    """Stop accepting these nodes. Returns the enrolment file, for aggregators whose folders are elsewhere.

    For devices that joined by themselves, `folder` is the server's or a helper's own, and a name is a
    device's id, a token or an invitation's name. There is then no file to send.
    """
    from veilrec.aggregators.members import Members
    from veilrec.protocol.keys import KEYS
    from veilrec.server import founding

    if Path(folder, KEYS).exists():
        Members(_open(folder, "server", "helper", "key-holder")).revoke(listed(names))
        return None
    return founding.revoke(Path(folder), listed(names))


def invite(folder: Folder, out: str | Path, *, tokens: bool = False, url: str | None = None) -> str:
    """As the server, write the invitation that an app ships with. Returns a line on it.

    Args:
        folder: The server's, or the one that `init` made.
        tokens: Each device needs a token of its own. Otherwise the invitation admits any number.
        url: The https URL of a reverse proxy in front of the server.
    """
    from veilrec.protocol import joining

    if url is not None and not is_url(url):
        raise SettingsError("--url must start with https://")
    if Path(out).exists():
        raise StorageError(f"{out} exists; choose another --out")
    own = Path(folder, "server") if Path(folder, "server").is_dir() else folder
    invitation = joining.invite(_open(own, "server"), tokens=tokens).model_copy(update={"url": url})
    invitation.write(Path(out))
    if invitation.token is None:
        return f"Wrote {out}. Each device also needs a token from `veilrec deploy tokens`."
    return (
        f"Wrote {out}. Anyone who has it can join, until you revoke {joining.token_name(invitation.token)}."
    )


def join(
    folder: Folder,
    invitation: str | Path,
    *,
    token: str | None = None,
    server: str | None = None,
    proxy: str | None = None,
) -> Device:
    """Make a device's keys in `folder`, and enrol it with the running server. See `Device.join`."""
    return Device.join(folder, invitation, token=token, server=server, proxy=proxy)


def sync(
    folder: Folder, *, server: str | None = None, proxy: str | None = None, defer: bool = False
) -> Synced:
    """Connect once, fetch the model, report to the open round, and return. See `Device.sync`."""
    return Device(folder, server=server, proxy=proxy).sync(defer=defer)


def server(
    folder: Folder,
    out: Folder,
    *,
    epsilon: float | None = None,
    stay: bool = False,
    every: float | None = None,
    items: str | Path | None = None,
    **options: Unpack[keywords.Job],
) -> Run:
    """Train once, and send the model to the devices.

    Args:
        out: The run folder. An unfinished run there is resumed, and a finished one only sent.
        epsilon: Spend less than the federation allows a run.
        stay: Never return, and keep serving the model to devices that come later.
        every: Never return, and start a job this many days after the last. `out` gets a folder for each.
        items: With `every`, a table that is read before each job and becomes the catalogue.
    """
    from veilrec.server.jobs import train, train_regularly

    if every is not None:
        table = None if items is None else Path(items)
        train_regularly(_open(folder, "server"), Path(out), parse(JobOptions, options), every, epsilon, table)
    if items is not None:
        raise SettingsError("--items needs --every; for one change, use `veilrec deploy catalogue`")
    return train(_open(folder, "server"), Path(out), parse(JobOptions, options), epsilon, stay=stay)


def audit(
    folder: Folder, run: Folder, *, epsilon: float, **options: Unpack[keywords.AuditJob]
) -> results.Audit:
    """Spend `epsilon` on a private audit of `run` on the devices. It is also stored there, with a report."""
    from veilrec.report.audit import audit_page
    from veilrec.server.audit import audit

    settings = parse(AuditJob, {**options, "epsilon": epsilon})
    return cast("results.Audit", audit(_open(folder, "server"), Path(run), settings, audit_page)[1])


def helper(folder: Folder, *, listen: str | None = None, metrics: str | None = None) -> None:
    """Serve as a helper until the process ends, at `listen` or the address in the federation file."""
    from veilrec.aggregators.rpc import run_service

    run_service(_open(folder, "helper"), listen, metrics)


def key_holder(folder: Folder, *, listen: str | None = None, metrics: str | None = None) -> None:
    """Serve as the key holder until the process ends, at `listen` or the address in the federation file."""
    from veilrec.aggregators.rpc import run_service

    run_service(_open(folder, "key-holder"), listen, metrics)


def client(folder: Folder, *, server: str | None = None, proxy: str | None = None) -> None:
    """Sync again and again until `withdraw`. `server` replaces the address in the federation file."""
    from veilrec.client.node import Participant

    Participant(_open(folder, "client")).run(server, proxy)


def status(folder: Folder) -> Status:
    """Any party's budget spent, rounds and refusals."""
    from veilrec.server.status import status

    return status(_open(folder))


def health(folder: Folder, *, listen: str | None = None) -> None:
    """Raises `VeilrecError` unless this party is running and reachable, at `listen` or its own address."""
    from veilrec.server.status import check_health

    check_health(_open(folder), listen)


def add(
    folder: Folder,
    history: str | Path | None = None,
    *,
    items: Names = (),
    attributes: Names = (),
    **options: Unpack[keywords.History],
) -> str:
    """Add to a device's history. Returns a line on what was read.

    Args:
        history: A file of interactions.
        items: Ids of items that the device's one user has just liked, in place of a file.
        attributes: That user's attributes, such as `"gender=F"`.
    """
    return Device(folder).add(items, history=history, attributes=attributes, **options)


def recommend(folder: Folder, **options: Unpack[keywords.DeviceLists]) -> pl.DataFrame:
    """Each local user's list, from the last model that the device received. It works offline."""
    return Device(folder).recommend(**options)


def export(folder: Folder) -> pl.DataFrame:
    """A device's history, one row for each interaction, with its user's attributes."""
    return Device(folder).export()


def erase(folder: Folder, *, user: str | None = None, everything: bool = False) -> None:
    """Delete the history and attributes of one `user`, or `everything`, for good. The ledger is kept."""
    Device(folder).erase(user=user, everything=everything)


def withdraw(folder: Folder) -> None:
    """Stop taking part. A running `client` sends no further report, and returns."""
    Device(folder).withdraw()


def rejoin(folder: Folder) -> None:
    """Undo `withdraw`, with the ledger as it was."""
    Device(folder).rejoin()


def _open(folder: Folder, *roles: str) -> PartyFolder:
    from veilrec.protocol.folder import PartyFolder

    return PartyFolder(Path(folder), *roles)
