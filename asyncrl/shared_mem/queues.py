"""The queues between a policy's rollout workers and its central inference.

A kill can ruin any faster-fifo queue that the process was using, so the learner and the runner never use these.
"""

import multiprocessing
import os
import pickle
import queue
from typing import Any, NamedTuple, Protocol

_BYTES_PER_MESSAGE = 256
_BYTES_PER_RECORD = 32


class Request(NamedTuple):
    """Row `t` of `slot` is filled in and needs actions."""

    slot: int
    t: int


class Queue(Protocol):
    """For messages of one or two whole numbers."""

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
    """Where faster-fifo is missing. A pipe never splits a short write, so records of one size need no lock."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._out, self._in = multiprocessing.Pipe(duplex=False)
        os.set_blocking(self._out.fileno(), False)

    def put(self, message: Any) -> None:
        os.write(self._in.fileno(), pickle.dumps(message).ljust(_BYTES_PER_RECORD))

    def take_all(self, timeout: float) -> list[Any]:
        self._out.poll(timeout)
        try:
            data = os.read(self._out.fileno(), self._capacity * _BYTES_PER_RECORD)
        except BlockingIOError:
            return []
        return [pickle.loads(data[at : at + _BYTES_PER_RECORD]) for at in range(0, len(data), _BYTES_PER_RECORD)]


def drain(connection: Any) -> None:
    """Drop what was sent to a worker that has died. It may have read half of a message."""
    while connection.poll(0):
        os.read(connection.fileno(), 1 << 20)
