"""What a party's folder says of it, and whether it answers."""

import time
from typing import Any

from veilrec.client.device.store import CONTACT, Store
from veilrec.errors import UnreachableError
from veilrec.federation.addresses import checked
from veilrec.federation.home import Home
from veilrec.flower.node import https_client, reaching
from veilrec.flower.wire import HEALTH
from veilrec.privacy.guarantee import guarantee, sentence
from veilrec.privacy.ledger import json_number
from veilrec.server.services.rpc import Channel

_SILENCE_SECONDS = 60
_ROUNDS_SHOWN = 20


def status(home: Home) -> dict[str, Any]:
    federation = home.federation
    found = {
        "role": home.role,
        "federation": home.fingerprint,
        "aggregation": federation.protocol.aggregation,
        "run_epsilon": json_number(federation.run_epsilon),
        "total_epsilon": json_number(federation.total_epsilon),
        "privacy": guarantee(home.ledger, federation.protocol, seeded=False),
        "rounds_paid": len(home.ledger.charges),
        "refusals": len(home.log.read("refused", "declined")),
    }
    if home.role == "client":
        store = Store(home)
        data = store.dataset()
        own = {"users": len(data.users), "interactions": int(data.matrix.nnz), "has_model": store.has_model}
        return found | own | {"withdrawn": store.is_withdrawn}
    enrolled = home.enrolment()
    return found | {
        "nodes": len(enrolled.active),
        "revoked": len(enrolled.nodes) - len(enrolled.active),
        "rounds": list({entry["round"]: entry for entry in home.log.read("released")}.values()),
        "last_event": next(reversed(home.log.read()), None),
    }


def status_text(found: dict[str, Any]) -> str:
    lines = [
        f"{found['role']} of federation {found['federation']}, under {found['aggregation']}",
        f"Budget: epsilon {found['total_epsilon']} in all, and at most {found['run_epsilon']} a run",
        f"Spent in {found['rounds_paid']} rounds: {sentence(found['privacy'])}",
        f"Requests refused: {found['refusals']}",
    ]
    if found["role"] == "client":
        lines.append(f"Users stored: {found['users']:,}, with {found['interactions']:,} interactions")
        lines.append(f"Model: {'received' if found['has_model'] else 'none yet'}")
        return "\n".join([*lines, *(["Withdrawn"] if found["withdrawn"] else [])])
    lines.append(f"Nodes: {found['nodes']:,} enrolled, {found['revoked']:,} revoked")
    for entry in found["rounds"][-_ROUNDS_SHOWN:]:
        counts = {name: entry.get(name) for name in ("accepted", "rejected")} | entry.get("missing", {})
        turnout = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        lines.append(f"  {entry['time']}  {entry['round']}  {entry['name']}: {turnout}")
    if last := found["last_event"]:
        lines.append(f"Last event: {last['event']} at {last['time']} {last.get('reason', '')}".rstrip())
    return "\n".join(lines)


def check_health(home: Home, address: str | None) -> None:
    """A service must answer over its own TLS. A client must have heard from the server lately."""
    if home.role == "client":
        contact = home.path / CONTACT
        if not contact.exists() or time.time() - contact.stat().st_mtime > _SILENCE_SECONDS:
            raise UnreachableError(f"the client has not reached the server in {_SILENCE_SECONDS} seconds")
    elif home.role == "server":
        with reaching(), https_client(checked(address or home.card.address), home.card.certificate) as client:
            client.get(HEALTH).raise_for_status()
    else:
        Channel(home, home.card, address).check_health()
