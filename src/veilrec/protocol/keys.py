"""Who the parties are: their secrets, their public cards and the enrolment."""

import datetime
import json
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from veilrec.crypto import sealing, signing
from veilrec.crypto.sealing import KEY_BYTES
from veilrec.errors import RefusedError, SettingsError, StorageError
from veilrec.protocol.options import MAX_CLIENTS, MAX_USERS_EACH, Address, checked
from veilrec.storage import Migrations, read_json, write_atomically, write_json


class Document(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        ser_json_bytes="hex",
        val_json_bytes="hex",
        ser_json_inf_nan="strings",
        hide_input_in_errors=True,
    )

    migrations: ClassVar[Migrations] = ()

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path, cls.migrations))
        except ValidationError as error:
            problem = error.errors()[0]
            place, reason = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
            raise StorageError(f"{path} is damaged: {place and place + ': '}{reason}") from error
        except SettingsError as error:
            raise StorageError(f"{path} is damaged: {error}") from error

    @classmethod
    def parse(cls, content: str | bytes) -> Self:
        """From a peer."""
        try:
            return cls.model_validate_json(content)
        except (ValidationError, SettingsError) as error:
            raise RefusedError(f"the {cls.__name__.strip('_').lower()} cannot be read") from error

    def stored(self) -> dict[str, Any]:
        return json.loads(self.model_dump_json())

    def write(self, path: Path, *, secret: bool = False) -> None:
        write_json(path, self.stored(), secret=secret, version=len(self.migrations) + 1)


ENROLMENT = "enrolment.json"
NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"

ClientId = Annotated[int, Field(ge=0, lt=1 << 48)]


def client_sizes(first: int, users: int, *, silos: bool) -> dict[int, int]:
    """A node's clients, and the users that each holds."""
    return {first: users} if silos else dict.fromkeys(range(first, first + users), 1)


class Node(Document):
    """It owns the `users` client ids from `first` on. They are never given to another node."""

    name: Annotated[str, Field(pattern=NAME)]
    first: ClientId
    users: Annotated[int, Field(ge=1, le=MAX_USERS_EACH)]
    node_key: bytes = b""
    """Version 0.1.0 connected with it."""
    signing_key: Annotated[bytes, Field(min_length=32, max_length=32)]
    revoked: bool = False


class Enrolled(Document):
    migrations = (lambda fields: fields | {"federation": None},)

    federation: str | None
    """Its fingerprint, which format 1 did not have."""
    silos: bool
    nodes: tuple[Node, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        nodes = self.nodes
        if any(before.first + before.users > after.first for before, after in pairwise(nodes)):
            raise ValueError("two nodes have the same client id")
        if not len(nodes) == len({node.name for node in nodes}) == len({node.signing_key for node in nodes}):
            raise ValueError("two nodes have the same name or key")
        if self.clients > MAX_CLIENTS:
            raise ValueError(f"it has over {MAX_CLIENTS:,} clients")
        return self

    @property
    def clients(self) -> int:
        return len(self.active) if self.silos else sum(node.users for node in self.active.values())

    @cached_property
    def active(self) -> dict[bytes, Node]:
        """The nodes that are not revoked, by the key with which they connect."""
        return {node.signing_key: node for node in self.nodes if not node.revoked}


KEYS, TLS, CARD = "keys.json", "tls.pem", "card.json"
TLS_NAME = "veilrec"
"""The name in every certificate. A peer pins the whole certificate, so addresses are free to change."""

Role = Literal["server", "aggregator", "client"]

_VALIDITY = datetime.timedelta(days=3650)
_ECDSA = ec.ECDSA(hashes.SHA256())


class Keys(Document):
    """`first` and `users` are a node's place in the enrolment."""

    role: Role
    signing: bytes = Field(default=b"", repr=False)
    sealing: bytes = Field(default=b"", repr=False)
    verify: bytes = Field(default=b"", repr=False)
    node: bytes = Field(default=b"", repr=False)
    record: bytes = b""
    """What a device shows, if it has made these keys itself."""
    first: ClientId = 0
    users: Annotated[int, Field(ge=1, le=MAX_USERS_EACH)] = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        own = {"server": [self.verify], "aggregator": [self.signing, self.sealing], "client": [self.signing]}
        if any(len(key) != KEY_BYTES for key in own[self.role]):
            raise ValueError(f"a key is not {KEY_BYTES} bytes long")
        return self


def _certificate(text: str) -> str:
    x509.load_pem_x509_certificate(text.encode("ascii"))
    return text


class Card(Document):
    """How to reach a party and know it."""

    address: Address
    certificate: Annotated[str, AfterValidator(_certificate)]
    sealing: bytes = b""
    signing: bytes = b""

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        key = x509.load_pem_x509_certificate(self.certificate.encode()).public_key()
        with suppress(InvalidSignature):
            if isinstance(key, ec.EllipticCurvePublicKey):
                key.verify(signature, message, _ECDSA)
                return True
        return False


def sign_as(tls: Path, message: bytes) -> bytes:
    """With the certificate's key. `message` is under 64 bytes, and all that TLS signs is longer."""
    key = serialization.load_pem_private_key(tls.read_bytes(), None)
    return cast("ec.EllipticCurvePrivateKey", key).sign(message, _ECDSA)


def new_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StorageError(f"{folder} is in the way, and keys are never replaced; choose a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)


def new_server(folder: Path, address: str, verify_key: bytes) -> Card:
    new_folder(folder)
    Keys(role="server", verify=verify_key).write(folder / KEYS, secret=True)
    return Card(address=address, certificate=_new_certificate(folder))


def new_aggregator(folder: Path, address: str) -> Card:
    """Keys that serve a helper or a key holder, whichever the federation turns out to need."""
    checked(address)
    new_folder(folder)
    sealing_key, sealing_public = sealing.new_key_pair()
    signing_key, signing_public = signing.new_key_pair()
    Keys(role="aggregator", sealing=sealing_key, signing=signing_key).write(folder / KEYS, secret=True)
    card = Card(
        address=address, certificate=_new_certificate(folder), sealing=sealing_public, signing=signing_public
    )
    card.write(folder / CARD)
    return card


def _new_certificate(folder: Path) -> str:
    """Self-signed, so there is no authority's key to guard. The folder gets it with its private key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    serial = x509.random_serial_number()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"{TLS_NAME} {serial:x}")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), serial)
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + _VALIDITY)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_atomically(folder / TLS, private + certificate, secret=True)
    return certificate.decode()
