"""Changes to a running federation: its catalogue, which the server signs, and its keys, which all do."""

import shutil
from pathlib import Path

from pydantic import Field

from veilrec.crypto import sealing
from veilrec.crypto.randomness import Randomness
from veilrec.data.dataset import Catalogue
from veilrec.data.options import DataOptions
from veilrec.data.spelling import check_same_ids
from veilrec.data.vectors import VECTORS
from veilrec.errors import RefusedError, SettingsError, StorageError
from veilrec.privacy.ledger import Charge
from veilrec.protocol.federation import FEDERATION, VERIFY_KEY_LABEL, protocol_keys
from veilrec.protocol.folder import NEXT_KEYS, PIN, PartyFolder, settle
from veilrec.protocol.keys import CARD, ENROLMENT, KEYS, Card, Enrolled, Keys, new_aggregator, new_server
from veilrec.protocol.updates import CatalogueChange, Chain, KeyChange, Terms, Update
from veilrec.server.founding import check_cards, read_catalogue
from veilrec.server.sizing import message_mb
from veilrec.training.job import Gate
from veilrec.training.options import TrainingSettings


class Proposal(Chain):
    """It goes round, and gathers signatures on its last update. Its `vouched` counts for nothing."""

    federation: str | None = None
    enrolment: Enrolled | None = None
    charges: dict[str, Charge] = Field(default_factory=dict)
    """What the signers have recorded, for a party that is new or restored."""
    has_gaps: bool = True
    """No signer has a whole ledger."""


def change_catalogue(
    server: PartyFolder, items: str | Path, risk: str | None = None, reading: DataOptions | None = None
) -> CatalogueChange | None:
    """Make the table `items` the catalogue, between two jobs. Items that it lacks are retired."""
    federation = server.federation
    old, table = federation.catalogue, read_catalogue(items, risk, reading or DataOptions())
    check_same_ids(str(items), table.ids, old.ids)
    added = tuple(item for item in table.ids if item not in old.positions)
    positions, values = Catalogue(old.ids + added).positions, {}
    for name, column in table.attributes.items():
        before = old.attributes.get(name, ("",) * len(old)) + ("",) * len(added)
        pairs = ((positions[item], value) for item, value in zip(table.ids, column, strict=True))
        if differing := {at: value for at, value in pairs if value != before[at]}:
            values[name] = differing
    absent, retired = (
        {at for at, item in enumerate(old.ids) if item not in table.positions},
        {*federation.retired},
    )
    # A retired item's vector from another model would make them all unusable.
    widths = {code.partition("v")[0] for code in table.attributes.get(VECTORS, ())}
    for at, code in enumerate(old.attributes.get(VECTORS, ()) if widths else ()):
        if at in absent and code and code.partition("v")[0] not in widths:
            values.setdefault(VECTORS, {})[at] = ""
    if not (added or values or absent != retired):
        return None
    if (server.path / NEXT_KEYS).exists() or server.is_restored:
        raise RefusedError("a change of keys is under way; finish it first, with `veilrec deploy accept`")
    settings = TrainingSettings.pinned_by(federation)
    change = CatalogueChange(
        added=added,
        attributes=values,
        retired=tuple(sorted(absent - retired)),
        returned=tuple(sorted(retired - absent)),
        max_message_bytes=federation.max_message_bytes,
    )
    grown = server.preview(_signed(server, change)).catalogue
    if settings.has_limits:
        Gate.of(grown, settings)
    room = max(federation.max_message_bytes, message_mb(settings, grown) << 20)
    change = change.model_copy(update={"max_message_bytes": room})
    server.take(_signed(server, change))
    return change


def _signed(server: PartyFolder, change: CatalogueChange) -> Terms:
    update = Update.of(server.federation, change)
    return Terms(since=server.federation.version, updates=(update.signed(0, server.sign(update.message)),))


def next_card(folder: PartyFolder, address: str | None = None) -> Path:
    """Keys that wait beside the present ones. Those that already wait stay, as a proposal may name them."""
    waiting = folder.path / NEXT_KEYS
    if (waiting / CARD).exists():
        if address not in (None, Card.read(waiting / CARD).address):
            raise SettingsError(
                f"{waiting} holds keys for another address; delete it if nobody has accepted them"
            )
        return waiting / CARD
    shutil.rmtree(waiting, ignore_errors=True)
    if folder.role == "server":
        new_server(waiting, address or folder.card.address, Randomness.secure().key()).write(waiting / CARD)
    else:
        new_aggregator(waiting, address or folder.card.address)
    return waiting / CARD


def propose(
    server: PartyFolder, out: Path, card: Card | None, replaces: str | None, address: str | None
) -> str:
    """The server's own keys always change, since an aggregator that leaves knows its verify key."""
    federation, cards = server.federation, list(server.federation.aggregators)
    if out.exists() and not _is_proposal(out):
        raise StorageError(f"{out} exists and is no proposal; choose another --out")
    if card:
        places = [at for at, own in enumerate(cards) if own.address == (replaces or card.address)]
        if len(places := places or ([0] if len(cards) == 1 and not replaces else [])) != 1:
            known = ", ".join(own.address for own in cards) or "none"
            raise SettingsError(
                f"give --replaces the address of one of this federation's aggregators: {known}"
            )
        check_cards([*dict.fromkeys([*cards, *(own for own in federation.former if own.sealing)]), card])
        cards[places[0]] = card
    elif replaces:
        raise SettingsError("--replaces needs the new party's --card")
    own = next_card(server, address)
    secret, label = Keys.read(own.with_name(KEYS)).verify, VERIFY_KEY_LABEL + federation.head.encode()
    helpers = protocol_keys(federation.protocol.aggregation, cards)["helper_keys"]
    sealed = tuple(sealing.seal(key, secret, label) for key in helpers)
    update = Update.of(
        federation, KeyChange(server=Card.read(own), aggregators=tuple(cards), verify_keys=sealed)
    )
    Proposal(
        updates=(*server.chain.updates, update),
        federation=(server.path / FEDERATION).read_bytes().decode(),
        enrolment=server.enrolment(),
    ).write(out)
    return accept(server, out)


def accept(folder: PartyFolder, file: Path, successor: Card | None = None, *, lost: bool = False) -> str:
    """Sign the last update in `file` if this party must, and take it once nobody else must."""
    proposal = Proposal.read(file)
    if not proposal.updates:
        return f"{file} holds no update."
    *earlier, last = proposal.updates
    vouched, is_behind = last.digest if lost else None, folder.is_restored
    if not folder.has(last.digest):
        # Checked whole, as if all had signed, before anything is signed or kept.
        after = folder.preview(Terms(updates=proposal.updates), last.digest)
        folder.take(Terms(updates=tuple(earlier)), earlier[-1].digest if lost and earlier else None)
        parties = folder.federation.parties
        if folder.role != "client" and folder.card in last.missing(parties):
            place = parties.index(folder.card)
            _check_successor(folder, after.parties[place], successor)
            if not isinstance(last.change.what, KeyChange):
                raise RefusedError(f"{file} holds a catalogue that this server has not signed")
            last = last.signed(place, folder.sign(last.message))
            recorded = {
                "charges": proposal.charges | folder.ledger.charges,
                "has_gaps": proposal.has_gaps and (is_behind or folder.ledger.has_gaps),
            }
            proposal = proposal.model_copy(update={"updates": (*earlier, last), **recorded})
            proposal.write(file)
        if (missing := last.missing(parties)) and not lost:
            others = " and then ".join(card.address for card in missing)
            return f"Not yet in force. Send {file} to {others}, for `veilrec deploy accept`, and then to all."
    if is_behind:
        folder.ledger.carry(proposal.charges, has_gaps=proposal.has_gaps)
    folder.take(Terms(updates=proposal.updates), vouched)
    return in_force(folder)


def accept_as_newcomer(path: Path, file: Path, *, lost: bool = False) -> str:
    """For a folder that `veilrec deploy keys` made. It gets the terms, the enrolment and the spent budget."""
    proposal = Proposal.read(file)
    if not (proposal.updates and proposal.federation and proposal.enrolment):
        raise StorageError(f"{file} is no proposal; `veilrec deploy propose` makes one")
    what = proposal.updates[-1].change.what
    if not isinstance(what, KeyChange) or Card.read(path / CARD) not in what.aggregators:
        raise RefusedError(f"{file} does not name {path / CARD}")
    terms = Terms(federation=proposal.federation, updates=proposal.updates)
    settle(path, terms, proposal.updates[-1].digest if lost else None)
    folder = PartyFolder(path)
    folder.ledger.carry(proposal.charges, has_gaps=proposal.has_gaps)
    proposal.enrolment.write(path / ENROLMENT)
    return in_force(folder)


def is_newcomer(path: Path) -> bool:
    return (path / CARD).exists() and not (path / PIN).exists()


def in_force(folder: PartyFolder) -> str:
    federation = folder.federation
    text = f"Version {federation.version} is in force in {folder.path}: {federation.head}"
    if folder.keys.role == "aggregator" and folder.card not in federation.aggregators:
        return f"{text}\nThis {folder.role} has been replaced. Delete its folder, and every backup of it."
    return text


def _check_successor(folder: PartyFolder, named: Card, successor: Card | None) -> None:
    """A signature hands this party's place to `named`, so its owner must know whose card that is."""
    waiting = folder.path / NEXT_KEYS / CARD
    if named not in (folder.card, successor, Card.read(waiting) if waiting.exists() else None):
        raise RefusedError(
            f"this would give the {folder.role}'s place to other keys, at {named.address}; if you agree, "
            "get their card from their owner, not from the server's, and give it as --successor"
        )


def _is_proposal(path: Path) -> bool:
    try:
        return Proposal.read(path).federation is not None
    except StorageError:
        return False
