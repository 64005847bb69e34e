"""The queues between a policy's rollout workers and its central inference.

Killing a process can corrupt a faster-fifo queue that it was using, so the learner and the main process use none.
"""

import multiprocessing
import os
import pickle
import queue
from typing import Any, NamedTuple, Protocol

_BYTES_PER_MESSAGE = 256
_BYTES_PER_RECORD = 32


class Request(NamedTuple):
    """Timestep `t` of `slot` is filled in and needs actions."""

    slot: int
    t: int


class Queue(Protocol):
    """For messages of one or two integers."""

    def put(self, message: Any) -> None: ...

    def take_all(self, timeout: float) -> list[Any]: ...


def make_queue(capacity: int) -> Queue:
    try:
        return FastQueue(capacity)
    except ImportError:
        return PipeQueue(capacity)


class FastQueue:
    """Holds `capacity` messages, so that a `put` never waits."""

    def __init__(self, capacity: int) -> None:
        import faster_fifo

        self._queue = faster_fifo.Queue(max_size_bytes=capacity * _BYTES_PER_MESSAGE)

    def put(self, message: Any) -> None:
        self._queue.put(message, block=False)

    def take_all(self, timeout: float) -> list[Any]:
        try:
            return self._queue.get_many(block=timeout > 0, timeout=float(timeout))
        except queue.Empty:
            return []


class PipeQueue:
    """The fallback without faster-fifo. A short pipe write is atomic, so fixed-size records need no lock."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)
        os.set_blocking(self._reader.fileno(), False)

    def put(self, message: Any) -> None:
        os.write(self._writer.fileno(), pickle.dumps(message).ljust(_BYTES_PER_RECORD))

    def take_all(self, timeout: float) -> list[Any]:
        self._reader.poll(timeout)
        try:
            data = os.read(self._reader.fileno(), self._capacity * _BYTES_PER_RECORD)
        except BlockingIOError:
            return []
        return [
            pickle.loads(data[offset : offset + _BYTES_PER_RECORD]) for offset in range(0, len(data), _BYTES_PER_RECORD)
        ]


def drain(connection: Any) -> None:
    """Discard what was sent to a dead worker, which may have read half of a message."""
    while connection.poll(0):
        os.read(connection.fileno(), 1 << 20)
