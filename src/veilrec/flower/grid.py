"""Grids that run outside Flower's own runtimes."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence

from veilrec.flower import FlowerRun, Grid, Message, RecordDict, start_local_run

_POLL_SECONDS = 0.02
_PULLED_AT_ONCE = 64


class LocalGrid(Grid):
    """A subclass lists its nodes, pushes messages and pulls replies."""

    def __init__(self) -> None:
        self._run = start_local_run()

    def set_run(self, run: FlowerRun) -> None:
        self._run = run

    @property
    def run(self) -> FlowerRun:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, group_id=group_id, ttl=ttl)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return [
            reply for _, reply in exchange(self, list(messages), math.inf if timeout is None else timeout)
        ]


def exchange(grid: Grid, messages: Sequence[Message], timeout: float) -> Iterator[tuple[Message, Message]]:
    """Each message with its reply, as it arrives. Flower's own grids hold all replies, and poll slowly."""
    waiting = dict(zip(grid.push_messages(messages), messages, strict=True))
    deadline = time.monotonic() + timeout
    while True:
        # Replies that came in time are all read, however long that takes.
        is_last, pending = time.monotonic() >= deadline, list(waiting)
        for start in range(0, len(pending), _PULLED_AT_ONCE):
            for reply in grid.pull_messages(pending[start : start + _PULLED_AT_ONCE]):
                if request := waiting.pop(reply.metadata.reply_to_message_id, None):
                    yield request, reply
        if is_last or not waiting:
            return
        time.sleep(_POLL_SECONDS)
