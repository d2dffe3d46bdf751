"""Sums with the bounds and the noise of an aggregation, but with nothing shared or encrypted."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from veilrec.crypto.randomness import SEED_BYTES, Randomness
from veilrec.crypto.sealing import SEALED_OVERHEAD
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.factors import factor_bytes
from veilrec.privacy.private_sum import Turnout, require_cohort
from veilrec.privacy.query import Query, decode_query
from veilrec.privacy.reports import Report
from veilrec.privacy.rounds import Round
from veilrec.progress import Progress
from veilrec.server.tallies import PlainTally
from veilrec.simulations.grid import Nodes, jobs_of
from veilrec.simulations.workers import Workers


class DirectCollector:
    """Bounds that the aggregators would verify in secret are checked in the clear."""

    def __init__(
        self, nodes: Nodes, workers: Workers[Nodes], randomness: Randomness, progress: Progress
    ) -> None:
        self._workers, self._randomness, self._progress = workers, randomness, progress
        self._clients = np.concatenate([node.ids for node in nodes])
        self._ends = np.cumsum([len(node.ids) for node in nodes])
        self.sizes = np.concatenate([node.sizes for node in nodes])

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> tuple[np.ndarray, Turnout]:
        by_node = np.split(self._clients[cohort], np.searchsorted(cohort, self._ends[:-1]))
        requests = [(node, asked.tolist()) for node, asked in enumerate(by_node) if len(asked)]
        broadcast, tally = query.encode(), PlainTally(round_)
        jobs = (partial(_tally, round_, broadcast, part) for part in jobs_of(requests, self._workers))
        for part in self._workers.map(jobs):
            tally.merge(part)
            self._progress.show(round_.label, len(tally.accepted), len(cohort))
        accepted = len(tally.accepted)
        require_cohort(round_.protocol, accepted)
        turnout = Turnout(
            accepted=accepted,
            rejected=tally.rejected,
            users=int(self.sizes[np.searchsorted(self._clients, list(tally.accepted))].sum()),
            bytes_up=report_bytes(round_) * (accepted + tally.rejected),
            bytes_down=(len(broadcast) + len(round_.model_dump_json())) * len(cohort),
        )
        noise = round_.aggregator_noise(self._randomness, round_.protocol.noise_draws(accepted))
        return tally.total + noise, turnout


def report_bytes(round_: Round) -> int:
    """What one honest client would send."""
    protocol = round_.protocol
    if protocol.aggregation == "shares":
        return round_.sharing.leader_bytes + len(protocol.helper_keys) * (SEED_BYTES + SEALED_OVERHEAD)
    if protocol.aggregation == "ckks":
        return round_.ckks.report_bytes
    factored = not protocol.silos and protocol.noise_at == "aggregators"
    return factor_bytes(round_.shape) if factored else 8 * round_.shape.size


def _tally(
    round_: Round, broadcast: bytes, requests: Sequence[tuple[int, list[int]]], nodes: Nodes
) -> PlainTally:
    tally, query, offered = PlainTally(round_), decode_query(broadcast), 0
    for node, asked in requests:
        for clients, update in nodes[node].updates(round_, query, asked):
            offered += len(clients)
            if isinstance(update, Clipped):
                tally.add_factors(clients, update)
            else:
                tally.add([Report(clients[0], update.tobytes())], clients)
    tally.rejected = offered - len(tally.accepted)
    return tally
