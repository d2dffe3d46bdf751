"""How a device enrols itself: an invitation, a token, its own keys and a record that aggregators check."""

import hashlib
import secrets
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from veilrec.crypto import signing
from veilrec.errors import RefusedError, ReportError, SettingsError, StorageError
from veilrec.protocol.federation import Federation
from veilrec.protocol.folder import RESTORED, PartyFolder, settle
from veilrec.protocol.keys import KEYS, Card, ClientId, Document, Keys
from veilrec.protocol.updates import Terms
from veilrec.storage import write_json

FIRST_OWN_ID = 1 << 40
"""Ids from here on come from a device's first key. The operator hands out those below."""
_SHARED, _SINGLE = "invitation", "token"
_MOST_KEYS, _RECORD_BYTES = 100, 1 << 15


class Invitation(Document):
    """All that a new device trusts. It fetches the terms, and checks them against these two digests."""

    federation: str
    head: str
    server: Card
    token: str | None = None
    """Admits any number of devices. Without it, each needs a token of its own."""
    url: str | None = None
    """Of a reverse proxy, through which devices reach the server."""


class _Record(Document):
    first: ClientId
    token: str
    keys: Annotated[tuple[bytes, ...], Field(min_length=1, max_length=_MOST_KEYS)]
    """Its public keys, oldest first."""
    handovers: tuple[bytes, ...] = ()
    """Each key's signature on the next."""
    signature: bytes = b""

    def message(self, federation: Federation, kind: bytes, content: bytes) -> bytes:
        return b"veilrec device " + kind + f" {federation.fingerprint} {self.first} ".encode() + content


class _Identity(Document):
    federation: str
    keys: Keys


class Member(NamedTuple):
    first: int
    signing_key: bytes
    token: str
    """The name of its token, if no other device may use that."""
    invitation: str
    """The name of whichever token admitted it. A node that the operator enrolled has none."""
    earlier: tuple[bytes, ...]


def invite(server: PartyFolder, *, tokens: bool = False) -> Invitation:
    federation = server.federation
    if federation.protocol.silos:
        raise SettingsError("silos cannot enrol themselves; use `veilrec deploy enrol`")
    return Invitation(
        federation=federation.fingerprint,
        head=federation.head,
        server=federation.server,
        token=None if tokens else _new_token(server, _SHARED),
    )


def tokens(server: PartyFolder, count: int) -> list[str]:
    return [_new_token(server, _SINGLE) for _ in range(count)]


def token_name(token: str) -> str:
    return token.partition(".")[0]


def join(
    path: Path,
    invitation: Invitation,
    terms: bytes,
    *,
    token: str | None = None,
    identity: bytes | None = None,
) -> PartyFolder:
    """Make a device's folder. One that exists keeps its keys and ledger, and takes the invitation's terms."""
    given = Terms.parse(terms) if terms else Terms()
    if not (path / KEYS).exists():
        if hashlib.sha256((given.federation or "").encode()).hexdigest() != invitation.federation:
            raise RefusedError("the server's federation file is not the one that the invitation names")
        federation = settle(path, given, invitation.head)
        if identity is None:
            keys = _with_token(_new_keys(federation), federation, token or invitation.token)
        elif (kept := _Identity.parse(identity)).federation == invitation.federation:
            keys = kept.keys
            write_json(path / RESTORED, {})
        else:
            raise RefusedError("the identity is that of a device in another federation")
        keys.write(path / KEYS, secret=True)
    folder = PartyFolder(path, "client")
    if folder.fingerprint != invitation.federation:
        raise StorageError(f"{path} belongs to another federation; choose a new folder")
    folder.take(given, invitation.head)
    if not folder.has(invitation.head):
        raise RefusedError("the server's terms are older than the invitation's, or are others")
    if token and folder.keys.first >= FIRST_OWN_ID:
        folder.replace_keys(_with_token(folder.keys, folder.federation, token))
    return folder


def identity(device: PartyFolder) -> bytes:
    """A secret for the app to keep beyond a reinstall. It holds no ledger, so it cannot be out of date."""
    return _Identity(federation=device.fingerprint, keys=device.keys).model_dump_json().encode()


def rotate_device(device: PartyFolder) -> None:
    """The old key signs the new one. The id and the ledger stay."""
    keys, federation = device.keys, device.federation
    own = _Record(first=keys.first, token="", keys=(signing.public_key(keys.signing),))
    record = _Record.parse(keys.record) if keys.record else own
    if len(record.keys) == _MOST_KEYS:
        raise RefusedError(f"a device can have {_MOST_KEYS} keys in its life")
    private, public = signing.new_key_pair()
    handover = signing.sign(keys.signing, record.message(federation, b"key", public))
    longer = {"keys": (*record.keys, public), "handovers": (*record.handovers, handover)}
    rotated = keys.model_copy(update={"signing": private})
    device.replace_keys(_with_record(rotated, federation, record.model_copy(update=longer)))


def check_record(content: bytes, federation: Federation) -> Member:
    """What a record proves by itself. Its reader must hold an id to its keys, and a token to one id."""
    if len(content) > _RECORD_BYTES:
        raise RefusedError("the enrolment record is too long")
    record = _Record.parse(content)
    try:
        for (old, new), handover in zip(pairwise(record.keys), record.handovers, strict=True):
            signing.verify(old, handover, record.message(federation, b"key", new))
        message = record.message(federation, b"token", record.token.encode())
        signing.verify(record.keys[-1], record.signature, message)
    except (ReportError, ValueError) as error:
        raise RefusedError("the enrolment record is not signed for this federation") from error
    name = ""
    if record.first >= FIRST_OWN_ID:
        if record.first != _id_of(record.keys[0], federation) or federation.protocol.silos:
            raise RefusedError("the enrolment record claims an id that is not its key's")
        name = _checked_token(record.token, federation)
    return Member(
        record.first, record.keys[-1], name if name.startswith(_SINGLE) else "", name, record.keys[:-1]
    )


def _new_keys(federation: Federation) -> Keys:
    private, public = signing.new_key_pair()
    record = _Record(first=_id_of(public, federation), token="", keys=(public,))
    return _with_record(Keys(role="client", signing=private, first=record.first), federation, record)


def _with_token(keys: Keys, federation: Federation, token: str | None) -> Keys:
    if not token:
        raise SettingsError("this invitation needs a token from the operator; give --token")
    _checked_token(token := token.strip(), federation)
    return _with_record(keys, federation, _Record.parse(keys.record).model_copy(update={"token": token}))


def _with_record(keys: Keys, federation: Federation, record: _Record) -> Keys:
    signature = signing.sign(keys.signing, record.message(federation, b"token", record.token.encode()))
    signed = record.model_copy(update={"signature": signature})
    return keys.model_copy(update={"record": signed.model_dump_json().encode()})


def _id_of(public: bytes, federation: Federation) -> int:
    digest = hashlib.sha256(federation.fingerprint.encode() + public).digest()
    return int.from_bytes(digest[:6], "big") | FIRST_OWN_ID


def _token_message(name: str, federation: Federation) -> bytes:
    return b"veilrec token" + hashlib.sha256(f"{federation.fingerprint} {name}".encode()).digest()


def _new_token(server: PartyFolder, kind: str) -> str:
    name = f"{kind}-{secrets.token_hex(8)}"
    return f"{name}.{server.sign(_token_message(name, server.federation)).hex()}"


def _checked_token(token: str, federation: Federation) -> str:
    """A former server key counts too, since apps that were shipped before it changed must still join."""
    name, _, signature = token.partition(".")
    servers = [federation.server, *federation.former[:: 1 + len(federation.aggregators)]]
    with suppress(ValueError):
        if any(
            card.has_signed(_token_message(name, federation), bytes.fromhex(signature)) for card in servers
        ):
            return name
    raise RefusedError("the token is not one that this federation's server made")
