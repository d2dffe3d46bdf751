"""What any party has spent and done, and whether it is running."""

import time
from typing import Any, TypedDict

from veilrec.aggregators.members import Members
from veilrec.client.connection import Connection, https_client
from veilrec.client.store import CONTACT, Store
from veilrec.errors import UnreachableError
from veilrec.privacy.guarantee import guarantee, sentence
from veilrec.privacy.ledger import json_number
from veilrec.protocol.calls import HEALTH
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import checked

_SILENCE_SECONDS = 60
_ROUNDS_SHOWN = 20


class Status(TypedDict, total=False):
    role: str
    federation: str
    version: int
    head: str
    unsigned: list[int]
    items: int
    unit: str
    aggregation: str
    run_epsilon: float | str
    total_epsilon: float | str
    privacy: Any
    rounds_paid: int
    refusals: int
    # A device's:
    id: int
    users: int
    interactions: int
    has_model: bool
    withdrawn: bool
    # An aggregator's:
    nodes: int
    revoked: int
    rounds: list[dict[str, Any]]
    last_event: dict[str, Any] | None


def status(folder: PartyFolder) -> Status:
    federation = folder.federation
    found: Status = {
        "role": folder.role,
        "federation": folder.fingerprint,
        "version": federation.version,
        "head": federation.head,
        "unsigned": list(federation.unsigned),
        "items": len(federation.items) - len(federation.retired),
        "unit": folder.unit,
        "aggregation": federation.protocol.aggregation,
        "run_epsilon": json_number(federation.run_epsilon),
        "total_epsilon": json_number(federation.total_epsilon),
        "privacy": guarantee(folder.ledger, federation.protocol, seeded=False),
        "rounds_paid": len(folder.ledger.charges),
        "refusals": len(folder.log.read("refused", "declined")),
    }
    if folder.role == "client":
        store = Store(folder)
        data = store.dataset()
        own: Status = {
            "id": folder.keys.first,
            "users": len(data.users),
            "interactions": int(data.matrix.nnz),
            "has_model": store.has_model,
        }
        return found | own | {"withdrawn": store.is_withdrawn}
    nodes = len((members := Members(folder)).nodes())
    return found | {
        "nodes": nodes,
        "revoked": members.everyone - nodes,
        "rounds": list({entry["round"]: entry for entry in folder.log.read("released")}.values()),
        "last_event": next(reversed(folder.log.read()), None),
    }


def status_text(found: Status) -> str:
    lines = [
        f"{found['role']} of federation {found['federation']}, under {found['aggregation']}",
        f"Terms: version {found['version']}, with {found['items']:,} items: {found['head']}",
        *(f"WARNING: version {own} was taken without a lost party's signature" for own in found["unsigned"]),
        f"Budget: epsilon {found['total_epsilon']} in all, and at most {found['run_epsilon']} a run",
        f"Spent in {found['rounds_paid']} rounds: {sentence(found['privacy'])}",
        found["unit"],
        f"Requests refused: {found['refusals']}",
    ]
    if found["role"] == "client":
        lines.append(f"Id: {found['id']}")
        lines.append(f"Users stored: {found['users']:,}, with {found['interactions']:,} interactions")
        lines.append(f"Model: {'received' if found['has_model'] else 'none yet'}")
        return "\n".join([*lines, *(["Withdrawn"] if found["withdrawn"] else [])])
    lines.append(f"Nodes: {found['nodes']:,} enrolled, {found['revoked']:,} revoked")
    for entry in found["rounds"][-_ROUNDS_SHOWN:]:
        counts = {"rejected": entry.get("rejected")} | entry.get("missing", {})
        turnout = f"{entry['accepted']:,} accepted" + (
            f" of {entry['asked']:,}" if entry.get("asked") else ""
        )
        turnout += "".join(f", {count:,} {name}" for name, count in counts.items() if count)
        lines.append(f"  {entry['time']}  {entry['round']}  {entry['name']}: {turnout}")
    if last := found["last_event"]:
        lines.append(f"Last event: {last['event']} at {last['time']} {last.get('reason', '')}".rstrip())
    return "\n".join(lines)


def check_health(folder: PartyFolder, address: str | None) -> None:
    """A service must answer over its own TLS. A client must have heard from the server lately."""
    if folder.role == "client":
        contact = folder.path / CONTACT
        if not contact.exists() or time.time() - contact.stat().st_mtime > _SILENCE_SECONDS:
            raise UnreachableError(f"the client has not reached the server in {_SILENCE_SECONDS} seconds")
    elif folder.role == "server":
        with https_client(checked(address or folder.card.address), folder.card.certificate) as client:
            Connection(client).call("GET", HEALTH)
    else:
        # A device need not hold gRPC in memory.
        from veilrec.aggregators.rpc import Remote

        Remote(folder, folder.card, address).check_health()
