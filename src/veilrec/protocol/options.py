"""Settings of a federation and of its server's jobs."""

import re
import socket
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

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


def is_url(server: str) -> bool:
    """Whether devices reach the server through a reverse proxy, and not at HOST:PORT."""
    return server.startswith("https://")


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


MAX_ITEMS = 2_000_000
MAX_CLIENTS = MAX_USERS_EACH = 1_000_000
LEAST_MESSAGE_MB, MAX_MESSAGE_MB = 16, 1024
LONGEST_JITTER = 60


class FederationOptions(BaseModel):
    """Federation"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    server: Address = Field(default="127.0.0.1:8700", description="Where devices reach the server.")
    aggregator: Addresses = Field(
        default=(), description="Where the server reaches a helper or the key holder. Default: port 8701 on."
    )
    card: tuple[str, ...] = Field(
        default=(), description="The card of a helper or key holder that made its own keys."
    )
    total_epsilon: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=True,
        description="Budget for all runs and audits together. Default: that of one run.",
    )
    period_days: float | None = Field(
        default=None,
        ge=1,
        allow_inf_nan=False,
        description="Give each period of this many days its own budget. Default: one for a user's lifetime.",
    )
    min_rating: float | None = Field(
        default=None, allow_inf_nan=False, description="Devices take lower ratings as seen, but not liked."
    )
    devices: int = Field(default=0, ge=0, le=100_000, description="Enrol this many nodes at once.")
    users_each: int = Field(default=1, ge=1, le=MAX_USERS_EACH, description="Users on each of those nodes.")
    silos: bool = Field(
        default=False, description="Each node is a silo, and sends one report for all its users."
    )
    max_message_mb: int | None = Field(
        default=None,
        ge=LEAST_MESSAGE_MB,
        le=MAX_MESSAGE_MB,
        description="Largest message that any party accepts, in MiB. Default: what these settings can need.",
    )
    max_rounds: int | None = Field(
        default=None, ge=1, description="Rounds that a device ever answers. Default: ample for the budget."
    )
    reply_jitter: float = Field(
        default=0.2,
        gt=0,
        le=LONGEST_JITTER,
        description="Scales the fixed time after which a report leaves: 5 times this many seconds, or more.",
    )


class JobOptions(BaseModel):
    """Job"""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    listen: str | None = Field(default=None, description="Default: the federation's server address.")
    aggregator: Addresses = Field(
        default=(), description="Reach the helpers or key holder here, not at their pinned addresses."
    )
    metrics: str | None = Field(default=None, description="Serve Prometheus metrics at this HOST:PORT.")
    target: int | None = Field(
        default=None,
        ge=1,
        le=MAX_CLIENTS,
        description="Plan for this many clients. Default: all that are enrolled.",
    )
    quorum: float = Field(
        default=0.25, gt=0, le=1, description="Share of its target without which a round does not close."
    )
    round_timeout: float | None = Field(
        default=None,
        gt=0,
        description="A round's deadline, in seconds. Default: 2 for each enrolled node, from 600 to a day.",
    )
    wait: float = Field(
        default=30,
        ge=0,
        description="Seconds to keep a round for its drawn devices, and to wait for the model to be fetched.",
    )
    patience: float = Field(
        default=3600, ge=0, description="Seconds to wait for a helper, or for a quorum past the deadline."
    )
    join_rate: int = Field(
        default=100, ge=1, description="Devices that may join from one public address in an hour."
    )
    abandon: bool = Field(default=False, description="Give up another job that is unfinished.")
