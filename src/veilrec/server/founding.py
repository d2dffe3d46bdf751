"""Makes a federation's folder, with one folder inside for each party, and keeps its enrolment."""

import math
import re
import time
from pathlib import Path

from filelock import FileLock

from veilrec.crypto import sealing, signing
from veilrec.crypto.randomness import Randomness
from veilrec.crypto.sealing import KEY_BYTES
from veilrec.data.attributes import read_attributes, read_risk, with_vectors
from veilrec.data.dataset import Catalogue, canonical_order
from veilrec.data.options import DataOptions, table_reading
from veilrec.errors import DataError, SettingsError
from veilrec.privacy.accounting import Budget, default_delta
from veilrec.protocol.federation import FEDERATION, Federation, protocol_keys, verify_key_label
from veilrec.protocol.folder import UPDATES, PartyFolder
from veilrec.protocol.keys import (
    ENROLMENT,
    KEYS,
    NAME,
    Card,
    Enrolled,
    Keys,
    Node,
    new_aggregator,
    new_folder,
    new_server,
)
from veilrec.protocol.options import MAX_CLIENTS, MAX_ITEMS, MAX_USERS_EACH
from veilrec.server.options import FoundingSettings
from veilrec.server.sizing import message_mb, run_rounds, try_settings
from veilrec.storage import checksum, write_atomically
from veilrec.training.job import protocol_for

_FIRST_AGGREGATOR_PORT = 8701
_SPARE_RUNS = 4


def create_federation(folder: Path, items: str | Path, settings: FoundingSettings) -> None:
    if settings.period_days and settings.counts_groups:
        raise SettingsError(
            "--rebalance and --max-recgap need users' attributes, which no period's budget covers; "
            "leave out --period-days"
        )
    catalogue = read_catalogue(items, settings.risk, table_reading(settings))
    settings = settings.model_copy(update={"risk": None})
    rounds, megabytes = run_rounds(settings), message_mb(settings, catalogue)
    try_settings(catalogue, settings)
    total = settings.total_epsilon or settings.epsilon
    if total < settings.epsilon:
        raise SettingsError(
            f"--total-epsilon {total:g} cannot pay for one run at --epsilon {settings.epsilon:g}"
        )
    for name, given, least in (
        ("--max-rounds", settings.max_rounds, rounds),
        ("--max-message-mb", settings.max_message_mb, megabytes),
    ):
        if given and given < least:
            raise SettingsError(f"{name} must be at least {least}, which one run can take")
    users = settings.devices * settings.users_each
    delta = settings.delta or default_delta(users)
    _check_room(delta, users, settings.devices if settings.silos else users)
    cards = [Card.read(Path(card)) for card in settings.card]
    parties = _aggregator_folders(folder, settings, cards)

    new_folder(folder)
    verify_key = Randomness.secure().key()
    server = new_server(folder / "server", settings.server, verify_key)
    cards += [new_aggregator(party, address) for party, address in parties.items()]
    protocol = protocol_for(settings, silos=settings.silos, **protocol_keys(settings.aggregation, cards))
    federation = Federation(
        protocol=protocol.model_copy(update={"period_days": settings.period_days}),
        started=time.time(),
        training=settings.pinned(),
        min_rating=settings.min_rating,
        run_epsilon=settings.epsilon,
        total_epsilon=total,
        delta=delta,
        max_message_bytes=(settings.max_message_mb or megabytes) << 20,
        max_rounds=settings.max_rounds or _ample_rounds(settings.epsilon, total, delta, rounds),
        reply_jitter=settings.reply_jitter,
        server=server,
        aggregators=tuple(cards),
        verify_keys=protocol.helper_keys,
        items=catalogue.ids,
        item_attributes=catalogue.attributes,
    )
    label = verify_key_label(federation.stored())
    sealed = tuple(sealing.seal(key, verify_key, label) for key in protocol.helper_keys)
    federation.model_copy(update={"verify_keys": sealed}).write(folder / FEDERATION)
    for party in (folder / "server", *parties):
        _settle(folder, party)
    for party in (folder, folder / "server", *parties):
        Enrolled(federation=checksum(folder / FEDERATION), silos=settings.silos).write(party / ENROLMENT)
    enrol(folder, [f"device-{number + 1}" for number in range(settings.devices)], settings.users_each)


def summary(folder: Path) -> str:
    """What was pinned, and what a first run or an audit would find missing."""
    server = PartyFolder(folder / "server")
    federation, clients = server.federation, server.enrolment().clients
    run, total, least = federation.run_epsilon, federation.total_epsilon, federation.protocol.min_cohort
    lines = [
        f"Made {folder} for {len(federation.items):,} items. Give each party its own folder, and no other.",
        f"Fingerprint: {server.fingerprint}",
    ]
    if clients < least:
        more = f"{'enrol' if server.federation.protocol.silos else 'invite or enrol'} {least - clients} more"
        lines.append(f"Note: --min-cohort is {least}, so {more}.")
    if run == total < math.inf:
        lines.append(f"Note: one run can spend all of epsilon {total:g}, leaving no audit (--total-epsilon).")
    return "\n".join(lines)


def enrol(folder: Path, names: list[str], users: int) -> Path:
    """Make a folder for each new node, with room for `users` users."""
    if not 1 <= users <= MAX_USERS_EACH:
        raise SettingsError(f"a node holds 1 to {MAX_USERS_EACH:,} users, and not {users:,}")
    terms = _terms(folder)
    with FileLock(folder / "enrolment.lock"):
        enrolled = terms.enrolment(folder / ENROLMENT)
        nodes = list(enrolled.nodes)
        taken = {node.name for node in nodes} | {entry.name for entry in folder.iterdir()}
        for name in names:
            if not re.fullmatch(NAME, name):
                raise SettingsError(f"{name!r} cannot name a node; use letters, digits, dots and dashes")
            if name in taken:
                raise SettingsError(f"the name {name} is taken in {folder}; choose another")
            taken.add(name)
        total = sum(node.users for node in enrolled.active.values()) + len(names) * users
        _check_room(terms.delta, total, enrolled.clients + len(names) if enrolled.silos else total)
        for name in names:
            nodes.append(_new_node(folder, name, nodes[-1].first + nodes[-1].users if nodes else 0, users))
        return _publish(folder, terms, nodes)


def revoke(folder: Path, names: list[str]) -> Path:
    terms = _terms(folder)
    with FileLock(folder / "enrolment.lock"):
        enrolled = terms.enrolment(folder / ENROLMENT)
        if unknown := set(names) - {node.name for node in enrolled.nodes}:
            raise SettingsError(f"no node named {min(unknown)!r} is enrolled in {folder}")
        nodes = [n.model_copy(update={"revoked": True}) if n.name in names else n for n in enrolled.nodes]
        return _publish(folder, terms, nodes)


def read_catalogue(items: str | Path, risk: str | None, reading: DataOptions) -> Catalogue:
    """Risk scores become part of it, so that every party has them."""
    table = read_attributes(items, "item", reading)
    if not 2 <= len(table.rows) <= MAX_ITEMS:
        raise DataError(f"{items} lists {len(table.rows):,} items, and a deployment takes 2 to {MAX_ITEMS:,}")
    ids = canonical_order(table.rows)
    catalogue = with_vectors(Catalogue(ids, table.aligned(ids)), reading)
    if risk is None:
        return catalogue
    scores = tuple(
        "" if math.isnan(own) else str(own) for own in read_risk(risk, catalogue, reading).tolist()
    )
    return Catalogue(ids, catalogue.attributes | {"risk": scores})


def check_cards(cards: list[Card]) -> None:
    if len({c.sealing for c in cards if len(c.sealing) == len(c.signing) == KEY_BYTES}) < len(cards):
        raise SettingsError("each --card must be another party's, as `veilrec deploy keys` made it")


def _terms(folder: Path) -> Federation:
    """A party's copy of the enrolment must not be edited alone, or two nodes could get the same ids."""
    if (folder / KEYS).exists():
        raise SettingsError(f"{folder} is one party's folder; give the folder that init made")
    if not (folder / FEDERATION).exists():
        raise SettingsError(f"{folder} has no {FEDERATION}; give the folder that init made")
    return Federation.read(folder / FEDERATION)


def _aggregator_folders(folder: Path, settings: FoundingSettings, cards: list[Card]) -> dict[Path, str]:
    """The folder and address of each helper or key holder that has brought no card."""
    count = {"shares": settings.helpers, "ckks": 1, "plain": 0}[settings.aggregation]
    given = len(cards) + len(settings.aggregator)
    if given not in (0, count):
        raise SettingsError(
            f"--aggregator and --card name {given} parties, and these settings need {count} beside the server"
        )
    check_cards(cards)
    role = "key-holder" if settings.aggregation == "ckks" else "helper"
    addresses = (
        settings.aggregator if given else [f"127.0.0.1:{_FIRST_AGGREGATOR_PORT + k}" for k in range(count)]
    )
    return {folder / (role if count == 1 else f"{role}-{k + 1}"): at for k, at in enumerate(addresses)}


def _ample_rounds(run: float, total: float, delta: float, each: int) -> int | None:
    """Enough for the full runs that the budget pays for, and a few smaller ones."""
    if math.isinf(total):
        return None
    runs = (Budget(run, delta).noise_multiplier(1) / Budget(total, delta).noise_multiplier(1)) ** 2
    return each * (round(runs) + _SPARE_RUNS)


def _check_room(delta: float, users: int, clients: int) -> None:
    if clients > MAX_CLIENTS:
        raise SettingsError(f"that makes {clients:,} clients, over the limit of {MAX_CLIENTS:,}; see --silos")
    if delta * users >= 1:
        raise SettingsError(
            f"delta {delta:g} would allow a whole history to be published; "
            f"a federation of {users:,} users needs a --delta below {1 / users:.2g}"
        )


def _new_node(folder: Path, name: str, first: int, users: int) -> Node:
    signing_key, signing_public = signing.new_key_pair()
    new_folder(folder / name)
    keys = Keys(role="client", signing=signing_key, first=first, users=users)
    keys.write(folder / name / KEYS, secret=True)
    _settle(folder, folder / name)
    return Node(name=name, first=first, users=users, signing_key=signing_public)


def _settle(folder: Path, party: Path) -> None:
    write_atomically(party / FEDERATION, (folder / FEDERATION).read_bytes())
    if (updates := folder / "server" / UPDATES).exists():
        write_atomically(party / UPDATES, updates.read_bytes())
    PartyFolder(party)


def _publish(folder: Path, terms: Federation, nodes: list[Node]) -> Path:
    """Update the list, and the copies of those aggregators whose folders are still here."""
    enrolled = Enrolled(federation=terms.fingerprint, silos=terms.protocol.silos, nodes=tuple(nodes))
    for path in (folder / ENROLMENT, *folder.glob(f"*/{ENROLMENT}")):
        enrolled.write(path)
    return folder / ENROLMENT
