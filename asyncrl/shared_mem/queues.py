"""The queues between a policy's rollout workers and its central inference.

A kill can ruin any faster-fifo queue that the process was using, so the learner and the runner never use these.
"""

import queue
from typing import Any, NamedTuple

import faster_fifo

_BYTES_PER_MESSAGE = 256


class Request(NamedTuple):
    """Row `t` of `slot` is filled in and needs actions."""

    slot: int
    t: int


class Queue:
    """Holds `capacity` small messages, so that a `put` never waits."""

    def __init__(self, capacity: int) -> None:
        self._queue = faster_fifo.Queue(max_size_bytes=capacity * _BYTES_PER_MESSAGE)

    def put(self, message: Any) -> None:
        self._queue.put(message, block=False)

    def take_all(self, timeout: float) -> list[Any]:
        try:
            return self._queue.get_many(block=timeout > 0, timeout=float(timeout))
        except queue.Empty:
            return []
