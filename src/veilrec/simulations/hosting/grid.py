"""A Flower Grid whose nodes live in worker processes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from veilrec.aggregators.tallies import Tally
from veilrec.client.app import client_app
from veilrec.client.clients import Clients
from veilrec.flower import Message, local_context, name_message
from veilrec.flower.grid import LocalGrid
from veilrec.server.app import add_replies
from veilrec.simulations.hosting.workers import Workers

Nodes = Sequence[Clients]
Part = TypeVar("Part")

# A job takes between these shares of one worker's part. Each sends back a partial sum, so few are cheaper.
_LARGEST_JOB, _SMALLEST_JOB = 1 / 4, 1 / 50


def jobs_of(parts: Sequence[Part], workers: Workers[Nodes]) -> Iterator[Sequence[Part]]:
    """Ever smaller jobs, so that the workers finish together."""
    done = 0
    while done < len(parts):
        left = len(parts) - done if workers.count > 1 else len(parts)
        size = math.ceil(max(_LARGEST_JOB * left, _SMALLEST_JOB * len(parts)) / workers.count)
        yield parts[done : done + size]
        done += size


class PoolGrid(LocalGrid):
    """Node `k` hosts the clients `nodes[k]`."""

    def __init__(self, nodes: Nodes, workers: Workers[Nodes]) -> None:
        super().__init__()
        self._nodes, self._workers = nodes, workers
        self._pushed: dict[str, Message] = {}
        self._message_ids = map(str, itertools.count())

    def get_node_ids(self) -> Iterable[int]:
        return range(len(self._nodes))

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = {next(self._message_ids): message for message in messages}
        for message_id, message in pushed.items():
            name_message(message, message_id)
        self._pushed |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Answered here, while the workers start. Rounds, which are the real work, go through `tally`."""
        messages = [self._pushed.pop(message_id) for message_id in message_ids if message_id in self._pushed]
        return list(_replies(messages, self._nodes))

    def tally(self, messages: Sequence[Message], open_tally: Callable[[], Tally]) -> Iterable[Tally]:
        return self._workers.map(
            partial(_tally, part, open_tally()) for part in jobs_of(messages, self._workers)
        )


def _replies(messages: Sequence[Message], nodes: Nodes) -> Iterator[Message]:
    app = client_app(lambda context: nodes[context.node_id])
    return (app(message, local_context(message.metadata.dst_node_id)) for message in messages)


def _tally(messages: Sequence[Message], tally: Tally, nodes: Nodes) -> Tally:
    for reply in zip(messages, _replies(messages, nodes), strict=True):
        add_replies(tally, [reply])
    return tally
