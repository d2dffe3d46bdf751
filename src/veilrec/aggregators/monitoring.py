"""A service's figures for Prometheus. They are counts and budgets, all of them public."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import host_and_port, listen

_HELP = {
    "epsilon_spent": "Epsilon of the client that has spent most.",
    "epsilon_budget": "Epsilon that a client may spend in all.",
    "rounds_total": "Rounds paid for.",
    "clients": "Enrolled clients that are not revoked.",
    "joins_total": "Devices that have enrolled themselves since the start.",
    "syncs_total": "Contacts of devices since the start.",
    "received_bytes_total": "Bytes of reports since the start.",
    "sent_bytes_total": "Bytes of queries and models since the start.",
    "round_target": "Reports that the open round wants.",
    "round_accepted": "Reports in the open round's sum.",
    "round_unverified": "Reports that are stored and wait for the helper.",
    "round_rejected": "Reports that failed their checks in the open round.",
    "round_declined": "Clients that declined the open round.",
    "round_deadline_seconds": "Unix time of the open round's deadline.",
}


class _Figures(Collector):
    def __init__(self, folder: PartyFolder, read: Callable[[], Mapping[str, float]]) -> None:
        self._folder, self._read = folder, read

    def collect(self) -> Iterator[Metric]:
        ledger = self._folder.ledger
        figures = {"epsilon_spent": ledger.spent, "epsilon_budget": ledger.budget.epsilon}
        for name, value in (figures | {"rounds_total": len(ledger.charges), **self._read()}).items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield kind(f"veilrec_{name}", _HELP[name], value)


@contextlib.contextmanager
def monitored(
    folder: PartyFolder, address: str | None, read: Callable[[], Mapping[str, float]]
) -> Iterator[None]:
    """Serves them over plain HTTP at `address`, if there is one."""
    if address is None:
        yield
        return
    registry, (host, port) = CollectorRegistry(), host_and_port(address)
    registry.register(_Figures(folder, read))
    ProcessCollector(registry=registry)
    # For its clear error.
    listen(address).close()
    server, _ = start_http_server(port, host, registry)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
