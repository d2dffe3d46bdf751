"""A party's secrets, and the public card that stands for them."""

import datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import AfterValidator, Field, model_validator

from veilrec.crypto import sealing, signing
from veilrec.crypto.sealing import KEY_BYTES
from veilrec.errors import StorageError
from veilrec.federation.addresses import Address, checked
from veilrec.federation.documents import Document
from veilrec.federation.enrolment import ClientId
from veilrec.federation.options import MAX_USERS_EACH
from veilrec.storage import write_atomically

KEYS, TLS, CARD = "keys.json", "tls.pem", "card.json"
TLS_NAME = "veilrec"
"""The name in every certificate. A peer pins the whole certificate, so addresses are free to change."""

Role = Literal["server", "aggregator", "client"]

_VALIDITY = datetime.timedelta(days=3650)


class Keys(Document):
    """`first` and `users` are a node's place in the enrolment."""

    role: Role
    signing: bytes = Field(default=b"", repr=False)
    sealing: bytes = Field(default=b"", repr=False)
    verify: bytes = Field(default=b"", repr=False)
    node: bytes = Field(default=b"", repr=False)
    first: ClientId = 0
    users: Annotated[int, Field(ge=1, le=MAX_USERS_EACH)] = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        own = {"server": [self.verify], "aggregator": [self.signing, self.sealing], "client": [self.signing]}
        if any(len(key) != KEY_BYTES for key in own[self.role]):
            raise ValueError(f"a key is not {KEY_BYTES} bytes long")
        if self.role == "client":
            serialization.load_pem_private_key(self.node, None)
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
