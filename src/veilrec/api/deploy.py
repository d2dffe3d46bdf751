"""Calls that set up a federation and look at its parties."""

import math
import time
from functools import partial
from pathlib import Path
from typing import Any

from veilrec.aggregators.rpc import Remote
from veilrec.client.store import CONTACT, Store
from veilrec.data.attributes import read_attributes, read_risk
from veilrec.data.dataset import Catalogue, canonical_order
from veilrec.data.options import DataOptions, table_reading
from veilrec.errors import DataError, UnreachableError
from veilrec.flower.node import https_client, reaching
from veilrec.flower.wire import HEALTH
from veilrec.privacy.guarantee import guarantee, sentence
from veilrec.privacy.ledger import json_number
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import MAX_ITEMS, checked
from veilrec.server.founding import Needs, create_federation
from veilrec.server.options import FoundingSettings
from veilrec.server.sizing import message_mb, run_rounds, try_settings
from veilrec.training.job import protocol_for


def init(folder: Path, items: Path, settings: FoundingSettings) -> None:
    catalogue = _catalogue(items, settings.risk, table_reading(settings))
    settings = settings.model_copy(update={"risk": None})
    needs = Needs(run_rounds(settings), message_mb(settings, len(catalogue)))
    try_settings(catalogue, settings)
    create_federation(
        folder, catalogue, settings, settings, settings.pinned(), partial(protocol_for, settings), needs
    )


def summary(folder: Path) -> str:
    """What was pinned, and what a first run or an audit would find missing."""
    home = PartyFolder(folder / "server")
    federation, clients = home.federation, home.enrolment().clients
    run, total, least = federation.run_epsilon, federation.total_epsilon, federation.protocol.min_cohort
    lines = [
        f"Made {folder} for {len(federation.items):,} items. Give each party its own folder, and no other.",
        f"Fingerprint: {home.fingerprint}",
    ]
    if clients < least:
        lines.append(f"Note: a round needs {least} clients (--min-cohort), so enrol {least - clients} more.")
    if run == total < math.inf:
        lines.append(f"Note: one run can spend all of epsilon {total:g}, leaving no audit (--total-epsilon).")
    return "\n".join(lines)


def _catalogue(items: Path, risk: str | None, reading: DataOptions) -> Catalogue:
    """Risk scores become part of it, so that every party has them."""
    table = read_attributes(items, "item", reading)
    if not 2 <= len(table.rows) <= MAX_ITEMS:
        raise DataError(f"{items} lists {len(table.rows):,} items, and a deployment takes 2 to {MAX_ITEMS:,}")
    ids = canonical_order(table.rows)
    catalogue = Catalogue(ids, table.aligned(ids))
    if risk is None:
        return catalogue
    scores = tuple(
        "" if math.isnan(own) else str(own) for own in read_risk(risk, catalogue, reading).tolist()
    )
    return Catalogue(ids, catalogue.attributes | {"risk": scores})


_SILENCE_SECONDS = 60
_ROUNDS_SHOWN = 20


def status(home: PartyFolder) -> dict[str, Any]:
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


def check_health(home: PartyFolder, address: str | None) -> None:
    """A service must answer over its own TLS. A client must have heard from the server lately."""
    if home.role == "client":
        contact = home.path / CONTACT
        if not contact.exists() or time.time() - contact.stat().st_mtime > _SILENCE_SECONDS:
            raise UnreachableError(f"the client has not reached the server in {_SILENCE_SECONDS} seconds")
    elif home.role == "server":
        with reaching(), https_client(checked(address or home.card.address), home.card.certificate) as client:
            client.get(HEALTH).raise_for_status()
    else:
        Remote(home, home.card, address).check_health()
