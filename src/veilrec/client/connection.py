"""A device's calls to the server. It listens on no port, and follows no redirect."""

import contextlib
import hashlib
import ssl
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from pydantic import ValidationError

from veilrec.errors import RefusedError, SettingsError, UnreachableError
from veilrec.protocol import calls
from veilrec.protocol.calls import PIECE_BYTES, Contact, File, Notice
from veilrec.protocol.options import checked, is_url
from veilrec.protocol.reports import Report

# A piece can take this long at 8 kbit/s.
_PIECE_SECONDS = 270
_RETRY_PAUSES = 0.1, 0.2, 0.5, 1, 1, 2, 2, 4, 4, 8, 8
_MOST_TERMS_BYTES = 1 << 29


class RoundClosed(Exception):
    """The round has no room for a report any more."""


class NotEnrolled(UnreachableError):
    pass


class UnknownServer(UnreachableError):
    """Its certificate is not the pinned one."""


def https_client(server: str, certificate: str | None, proxy: str | None = None) -> httpx.Client:
    """HOST:PORT must hold `certificate`, and a URL an ordinary one. Only a `proxy` given here is used.

    With no `certificate`, anyone may answer. That is for the terms alone, which are signed.
    """
    if is_url(server):
        trust = ssl.create_default_context()
    else:
        # The one trusted certificate is the server's own, so its name adds nothing.
        server, trust = f"https://{checked(server)}", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.check_hostname, trust.minimum_version = False, ssl.TLSVersion.TLSv1_3
        if certificate:
            trust.load_verify_locations(cadata=certificate)
        else:
            trust.verify_mode = ssl.CERT_NONE
    if proxy is not None and not proxy.startswith(("http://", "https://")):
        raise SettingsError("--proxy must be a URL, such as http://proxy.example.com:3128")
    try:
        return httpx.Client(
            base_url=server,
            verify=trust,
            proxy=proxy,
            trust_env=False,
            headers={"accept-encoding": "identity"},
            timeout=httpx.Timeout(_PIECE_SECONDS, connect=20),
        )
    except (httpx.InvalidURL, ValueError) as error:
        raise SettingsError(f"the URL of the server or the proxy is not valid: {error}") from error


class Connection:
    """Once the server has answered, a call that fails is repeated after each of `pauses`."""

    def __init__(
        self,
        client: httpx.Client,
        federation: str = "",
        signing_key: bytes = b"",
        pauses: tuple[float, ...] = _RETRY_PAUSES,
    ) -> None:
        self._client, self._federation, self._key = client, federation, signing_key
        self._pauses, self._has_answered = pauses, False

    def close(self) -> None:
        self._client.close()

    def sync(self, contact: Contact) -> Notice:
        try:
            return Notice.model_validate_json(
                self.call("POST", calls.SYNC, contact.model_dump_json().encode())
            )
        except ValidationError as error:
            raise UnreachableError("no usable answer from the server: its notice is malformed") from error

    def upload(self, round_key: str, report: Report, held: int = 0) -> None:
        """When this returns, the report is on the server's disk."""
        packed = calls.pack_report(report)
        for start in range(min(held, len(packed) - 1) // PIECE_BYTES * PIECE_BYTES, len(packed), PIECE_BYTES):
            path = f"{calls.REPORTS}/{round_key}/{report.client}/{len(packed)}/{start}"
            self.call("PUT", path, packed[start : start + PIECE_BYTES])

    def download(self, file: File, folder: Path) -> bytes:
        """What has arrived stays in `folder`, and is not fetched again."""
        path = folder / file.digest
        with path.open("ab") as kept:
            start = min(kept.tell(), file.size)
            kept.truncate(start)
            for piece in self._pieces(f"{calls.FILES}/{file.digest}", start, file.size):
                kept.write(piece)
                kept.flush()
        if hashlib.sha256(content := path.read_bytes()).hexdigest() != file.digest:
            path.unlink()
            raise UnreachableError("a file from the server does not match its digest")
        return content

    def terms(self, since: int | None) -> bytes:
        """The updates after a version, or everything."""
        return b"".join(
            self._pieces(f"{calls.TERMS}/{'all' if since is None else since}", 0, _MOST_TERMS_BYTES)
        )

    def _pieces(self, path: str, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, PIECE_BYTES):
            yield (piece := self.call("GET", f"{path}/{at}"))
            if len(piece) < PIECE_BYTES:
                return

    def call(self, method: str, path: str, body: bytes = b"") -> bytes:
        for pause in self._pauses if self._has_answered else ():
            with contextlib.suppress(_Interrupted):
                return self._once(method, path, body)
            time.sleep(pause)
        return self._once(method, path, body)

    def _once(self, method: str, path: str, body: bytes) -> bytes:
        signed = self._key and method != "GET"
        headers = (
            {"authorization": calls.authorization(self._key, self._federation, path, body)} if signed else {}
        )
        answer = bytearray()
        kind: type[UnreachableError]
        try:
            with self._client.stream(method, path, content=body, headers=headers) as response:
                for chunk in response.iter_raw():
                    answer += chunk
                    if len(answer) > PIECE_BYTES:
                        raise UnreachableError("the server sent a message past the size limit")
        except httpx.HTTPError as error:
            kind = UnknownServer if "CERTIFICATE_VERIFY_FAILED" in str(error) else _Interrupted
            raise kind(f"no usable answer from the server: {error}") from error
        if (status := response.status_code) == 409 and method == "PUT":
            raise RoundClosed
        if status == 403 and path == calls.JOIN:
            raise RefusedError(
                f"the server does not enrol this device: {answer[:300].decode(errors='replace')}"
            )
        if not response.is_success:
            if status == 401:
                raise NotEnrolled("the server does not accept this device: it is revoked or not enrolled")
            if status == 429:
                raise UnreachableError("the server has had too many calls from this address; try again later")
            kind = _Interrupted if status >= 500 else UnreachableError
            raise kind(f"the server answered with status {status}")
        self._has_answered = True
        return bytes(answer)


class _Interrupted(UnreachableError):
    """The same call may well succeed in a moment."""
