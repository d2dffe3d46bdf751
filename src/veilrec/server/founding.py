"""Makes a federation's folder, with one folder inside for each party, and keeps its enrolment."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from veilrec.crypto import sealing, signing
from veilrec.crypto.randomness import Randomness
from veilrec.crypto.sealing import KEY_BYTES
from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.flower.wire import new_node_key
from veilrec.privacy.accounting import Budget, default_delta
from veilrec.privacy.options import PrivacyOptions
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.protocol.federation import FEDERATION, Federation, protocol_keys, verify_key_label
from veilrec.protocol.folder import PartyFolder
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
from veilrec.protocol.options import MAX_CLIENTS, FederationOptions
from veilrec.storage import checksum, write_atomically

_FIRST_AGGREGATOR_PORT = 8701
_SPARE_RUNS = 4


@dataclass(frozen=True)
class Needs:
    """The most that one run can take."""

    rounds: int
    message_mb: int


def create_federation(
    folder: Path,
    catalogue: Catalogue,
    options: FederationOptions,
    privacy: PrivacyOptions,
    training: Mapping[str, Any],
    protocol_for: Callable[..., ProtocolTerms],
    needs: Needs,
) -> None:
    total = options.total_epsilon or privacy.epsilon
    if total < privacy.epsilon:
        raise SettingsError(
            f"--total-epsilon {total:g} cannot pay for one run at --epsilon {privacy.epsilon:g}"
        )
    for name, given, least in (
        ("--max-rounds", options.max_rounds, needs.rounds),
        ("--max-message-mb", options.max_message_mb, needs.message_mb),
    ):
        if given and given < least:
            raise SettingsError(f"{name} must be at least {least}, which one run can take")
    users = options.devices * options.users_each
    delta = privacy.delta or default_delta(users)
    _check_room(delta, users, options.devices if options.silos else users)
    cards = [Card.read(Path(card)) for card in options.card]
    homes = _aggregator_homes(folder, options, privacy, cards)

    new_folder(folder)
    verify_key = Randomness.secure().key()
    server = new_server(folder / "server", options.server, verify_key)
    cards += [new_aggregator(home, address) for home, address in homes.items()]
    protocol = protocol_for(silos=options.silos, **protocol_keys(privacy.aggregation, cards))
    federation = Federation(
        protocol=protocol,
        training=dict(training),
        min_rating=options.min_rating,
        run_epsilon=privacy.epsilon,
        total_epsilon=total,
        delta=delta,
        max_message_bytes=(options.max_message_mb or needs.message_mb) << 20,
        max_rounds=options.max_rounds or _ample_rounds(privacy.epsilon, total, delta, needs.rounds),
        reply_jitter=options.reply_jitter,
        server=server,
        aggregators=tuple(cards),
        verify_keys=protocol.helper_keys,
        items=catalogue.ids,
        item_attributes=catalogue.attributes,
    )
    label = verify_key_label(federation.stored())
    sealed = tuple(sealing.seal(key, verify_key, label) for key in protocol.helper_keys)
    federation.model_copy(update={"verify_keys": sealed}).write(folder / FEDERATION)
    for home in (folder / "server", *homes):
        _settle(folder, home)
    for home in (folder, folder / "server", *homes):
        Enrolled(federation=checksum(folder / FEDERATION), silos=options.silos).write(home / ENROLMENT)
    enrol(folder, [f"device-{number + 1}" for number in range(options.devices)], options.users_each)


def enrol(folder: Path, names: list[str], users: int) -> None:
    """Make a folder for each new node, with room for `users` users."""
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
        _publish(folder, terms, nodes)


def revoke(folder: Path, names: list[str]) -> None:
    terms = _terms(folder)
    with FileLock(folder / "enrolment.lock"):
        enrolled = terms.enrolment(folder / ENROLMENT)
        if unknown := set(names) - {node.name for node in enrolled.nodes}:
            raise SettingsError(f"no node named {min(unknown)!r} is enrolled in {folder}")
        nodes = [n.model_copy(update={"revoked": True}) if n.name in names else n for n in enrolled.nodes]
        _publish(folder, terms, nodes)


def _terms(folder: Path) -> Federation:
    """A party's copy of the enrolment must not be edited alone, or two nodes could get the same ids."""
    if (folder / KEYS).exists():
        raise SettingsError(f"{folder} is one party's folder; give the folder that init made")
    if not (folder / FEDERATION).exists():
        raise SettingsError(f"{folder} has no {FEDERATION}; give the folder that init made")
    return Federation.read(folder / FEDERATION)


def _aggregator_homes(
    folder: Path, options: FederationOptions, privacy: PrivacyOptions, cards: list[Card]
) -> dict[Path, str]:
    """The folder and address of each helper or key holder that has brought no card."""
    count = {"shares": privacy.helpers, "ckks": 1, "plain": 0}[privacy.aggregation]
    given = len(cards) + len(options.aggregator)
    if given not in (0, count):
        raise SettingsError(
            f"--aggregator and --card name {given} parties, and these settings need {count} beside the server"
        )
    if len({c.sealing for c in cards if len(c.sealing) == len(c.signing) == KEY_BYTES}) < len(cards):
        raise SettingsError("each --card must be another party's, as `veilrec deploy keys` made it")
    role = "key-holder" if privacy.aggregation == "ckks" else "helper"
    addresses = (
        options.aggregator if given else [f"127.0.0.1:{_FIRST_AGGREGATOR_PORT + k}" for k in range(count)]
    )
    return {folder / (role if count == 1 else f"{role}-{k + 1}"): at for k, at in enumerate(addresses)}


def _ample_rounds(run: float, total: float, delta: float, run_rounds: int) -> int | None:
    """Enough for the full runs that the budget pays for, and a few smaller ones."""
    if math.isinf(total):
        return None
    runs = (Budget(run, delta).noise_multiplier(1) / Budget(total, delta).noise_multiplier(1)) ** 2
    return run_rounds * (round(runs) + _SPARE_RUNS)


def _check_room(delta: float, users: int, clients: int) -> None:
    if clients > MAX_CLIENTS:
        raise SettingsError(f"that makes {clients:,} clients, over the limit of {MAX_CLIENTS:,}; see --silos")
    if delta * users >= 1:
        raise SettingsError(
            f"delta {delta:g} would allow a whole history to be published; "
            f"a federation of {users:,} users needs a --delta below {1 / users:.2g}"
        )


def _new_node(folder: Path, name: str, first: int, users: int) -> Node:
    node_key, node_public = new_node_key()
    signing_key, signing_public = signing.new_key_pair()
    new_folder(folder / name)
    keys = Keys(role="client", node=node_key, signing=signing_key, first=first, users=users)
    keys.write(folder / name / KEYS, secret=True)
    _settle(folder, folder / name)
    return Node(name=name, first=first, users=users, node_key=node_public, signing_key=signing_public)


def _settle(folder: Path, home: Path) -> None:
    write_atomically(home / FEDERATION, (folder / FEDERATION).read_bytes())
    PartyFolder(home)


def _publish(folder: Path, terms: Federation, nodes: list[Node]) -> None:
    """Update the list, and the copies of those aggregators whose folders are still here."""
    enrolled = Enrolled(federation=terms.fingerprint, silos=terms.protocol.silos, nodes=tuple(nodes))
    for path in (folder / ENROLMENT, *folder.glob(f"*/{ENROLMENT}")):
        enrolled.write(path)
