"""Where a party listens."""

import re
import socket
from typing import Annotated

from pydantic import AfterValidator

from veilrec.errors import SettingsError

_ADDRESS = re.compile(r"(?:([A-Za-z0-9][\w.-]*)|\[([0-9A-Fa-f:]+)\]):([0-9]{1,5})", re.ASCII)


def host_and_port(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise SettingsError(f"{address!r} is not an address; write HOST:PORT, such as 127.0.0.1:8700")
    return match[1] or match[2], int(match[3])


def checked(address: str) -> str:
    host_and_port(address)
    return address


def listen(address: str) -> socket.socket:
    host, port = host_and_port(address)
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0].lower()
        raise SettingsError(f"cannot listen on {address}: {reason}; free it, or see --listen") from error
    # Connections inherit this. Without it, each small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


Address = Annotated[str, AfterValidator(checked)]
Addresses = Annotated[tuple[str, ...], AfterValidator(lambda addresses: tuple(map(checked, addresses)))]
