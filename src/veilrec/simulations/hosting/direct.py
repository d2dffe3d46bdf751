"""Sums with the bounds and the noise of an aggregation, but with nothing shared or encrypted."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from veilrec.aggregators.tallies import PlainTally
from veilrec.client.clients import Clients
from veilrec.crypto.randomness import Randomness
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.private_sum import Turnout, require_cohort
from veilrec.privacy.query import Query, decode_query
from veilrec.privacy.rounds import Round
from veilrec.progress import Progress
from veilrec.protocol.reports import Report, download_bytes, upload_bytes
from veilrec.simulations.hosting.grid import Nodes, jobs_of
from veilrec.simulations.hosting.population import SimulatedClients
from veilrec.simulations.hosting.workers import Workers


class DirectCollector:
    """Bounds that the aggregators would verify in secret are checked in the clear.

    `aggregators` are their sources of noise, so a seeded sum is the one that the protocol would give.
    """

    def __init__(
        self, nodes: Nodes, workers: Workers[Nodes], aggregators: Sequence[Randomness], progress: Progress
    ) -> None:
        self._workers, self._aggregators, self._progress = workers, aggregators, progress
        self._clients = np.concatenate([node.ids for node in nodes])
        self._ends = np.cumsum([len(node.ids) for node in nodes])
        self.sizes = np.concatenate([node.sizes for node in nodes])

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> tuple[np.ndarray, Turnout]:
        by_node = np.split(self._clients[cohort], np.searchsorted(cohort, self._ends[:-1]))
        requests = [(node, asked.tolist()) for node, asked in enumerate(by_node) if len(asked)]
        broadcast, tally, owed = query.encode(), PlainTally(round_), 0
        jobs = (partial(_tally, round_, broadcast, part) for part in jobs_of(requests, self._workers))
        for part, unnoised in self._workers.map(jobs):
            tally.merge(part)
            owed += unnoised
            self._progress.show(round_.label, len(tally.accepted), len(cohort))
        accepted = len(tally.accepted)
        require_cohort(round_.protocol, accepted)
        turnout = Turnout(
            accepted=accepted,
            rejected=tally.rejected,
            users=int(self.sizes[np.searchsorted(self._clients, sorted(tally.accepted))].sum()),
            bytes_up=upload_bytes(round_) * (accepted + tally.rejected),
            bytes_down=download_bytes(round_, broadcast) * len(cohort),
        )
        noise = [round_.aggregator_noise(source) for source in self._aggregators]
        if owed:
            noise.append(round_.noise(self._aggregators[0].child("devices", round_.key), owed))
        return tally.total + np.sum(noise, axis=0), turnout


def _tally(
    round_: Round, broadcast: bytes, requests: Sequence[tuple[int, list[int]]], nodes: Nodes
) -> tuple[PlainTally, int]:
    """A part of the sum, and the number of devices whose noise it still lacks."""
    tally, query, offered, unnoised = PlainTally(round_), decode_query(broadcast), 0, 0
    for place, asked in requests:
        node, before = nodes[place], len(tally.accepted)
        if deferred := _noise_can_wait(node):
            node = replace(node, protocol=node.protocol.model_copy(update={"noise_at": "aggregators"}))
        for clients, update in node.updates(round_, query, asked):
            offered += len(clients)
            if isinstance(update, Clipped):
                tally.add_factors(clients, update)
            else:
                tally.add([Report(clients[0], update.tobytes())], clients)
        unnoised += deferred * (len(tally.accepted) - before)
    tally.rejected = offered - len(tally.accepted)
    return tally, unnoised


def _noise_can_wait(node: Clients) -> bool:
    """Honest devices' Gaussians add up to one Gaussian, which is drawn once for the cohort."""
    is_honest, protocol = type(node) is SimulatedClients, node.protocol
    return is_honest and protocol.noise_at == "device" and protocol.mechanism == "gaussian"
