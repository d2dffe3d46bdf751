"""Grids that run outside Flower's own runtimes."""

import itertools
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence

from veilrec.flower import Error, FlowerRun, Grid, Message, RecordDict, name_message, start_local_run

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
    return itertools.chain.from_iterable(batches(grid, messages, timeout))


def batches(
    grid: Grid, messages: Sequence[Message], timeout: float
) -> Iterator[list[tuple[Message, Message]]]:
    """A batch holds the replies that arrived while the one before was being dealt with."""
    waiting = dict(zip(grid.push_messages(messages), messages, strict=True))
    deadline = time.monotonic() + timeout
    while True:
        # Replies that came in time are all read, however long that takes.
        is_last, pending = time.monotonic() >= deadline, list(waiting)
        arrived = (
            (request, reply)
            for start in range(0, len(pending), _PULLED_AT_ONCE)
            for reply in grid.pull_messages(pending[start : start + _PULLED_AT_ONCE])
            if (request := waiting.pop(reply.metadata.reply_to_message_id, None))
        )
        while batch := list(itertools.islice(arrived, _PULLED_AT_ONCE)):
            yield batch
        if is_last or not waiting:
            return
        time.sleep(_POLL_SECONDS)


GONE = Error(5, "gone")
_ROLL_CALL_SECONDS = 0.25


class Mailbox(LocalGrid):
    """Holds one exchange at a time, in memory: pushing messages withdraws those still unanswered.

    A message is handed out again until its node answers it, so a crash or a cut connection loses nothing.
    """

    def __init__(self, online: Callable[[], set[int]], wake: Callable[[], object]) -> None:
        super().__init__()
        self._online, self._wake = online, wake
        self._lock = threading.Lock()
        self._waiting: dict[int, dict[str, Message]] = {}
        self._replies: dict[str, Message] = {}
        self._next_roll_call = 0.0

    def get_node_ids(self) -> Iterable[int]:
        return self._online()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = {uuid.uuid4().hex: message for message in messages}
        with self._lock:
            self._waiting, self._replies = {}, {}
            for message_id, message in pushed.items():
                name_message(message, message_id)
                self._waiting.setdefault(message.metadata.dst_node_id, {})[message_id] = message
        self._wake()
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        with self._lock:
            if self._waiting and time.monotonic() >= self._next_roll_call:
                self._call_roll()
            return [self._replies.pop(name) for name in message_ids if name in self._replies]

    def next_for(self, node: int) -> Message | None:
        with self._lock:
            return next(iter(self._waiting.get(node, {}).values()), None)

    def answer(self, node: int, reply: Message) -> None:
        """Anything but a first reply to one of this very node's messages is dropped."""
        with self._lock:
            queue, name = self._waiting.get(node, {}), reply.metadata.reply_to_message_id
            if reply.has_content() != reply.has_error() and name in queue:
                del queue[name]
                self._replies[name] = reply
                if not queue:
                    del self._waiting[node]

    def _call_roll(self) -> None:
        """An absent node may still join in for as long as the exchange waits for another."""
        if self._online().isdisjoint(self._waiting):
            for queue in self._waiting.values():
                self._replies |= {name: Message(GONE, reply_to=asked) for name, asked in queue.items()}
            self._waiting = {}
        self._next_roll_call = time.monotonic() + _ROLL_CALL_SECONDS
