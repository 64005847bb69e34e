"""Receives full slots from the rollout workers, and returns them once they are consumed."""

import selectors
import sys
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from asyncrl.core.trajectory import STATE, agents_of
from asyncrl.shared_mem.slots import SlotHandle, Slots

Trajectories = dict[str, np.ndarray]


class SlotLinks(NamedTuple):
    slots: Slots
    rollout_workers: list[Connection]


class TrajectoryReceiver:
    """Hands out trajectories no faster than they are asked for, so the learner never holds a second copy of a slot.

    If `synchronous`, a round is one slot from every group. Its slots are handed out in group order, not arrival order,
    and are released only when more is asked for, by which time the learner has published its new weights.
    """

    def __init__(self, links: SlotLinks, synchronous: bool, on_message: Callable[[Any], None] = lambda _: None) -> None:
        (self._slots, self._rollout_workers), self._synchronous = links, synchronous
        self._on_message = on_message
        self._selector = selectors.DefaultSelector()
        for index, connection in enumerate(self._rollout_workers):
            self._selector.register(connection, selectors.EVENT_READ, index)
        self._waiting: deque[tuple[SlotHandle, Connection]] = deque()
        self._consumed: list[tuple[SlotHandle, Connection]] = []
        self._taken = 0

    @property
    def midway(self) -> bool:
        """Whether part of a slot, or of a round, has been handed out and the rest has not."""
        return bool(self._taken or (self._consumed and self._waiting))

    def holds_up_evaluation(self) -> bool:
        return False

    def wait(self, timeout: float) -> bool:
        """Whether there is something to hand out."""
        if self.midway:
            return True
        self._release_slots()
        needed = self._slots.groups if self._synchronous else 1
        readable = self._selector.select(timeout if len(self._waiting) < needed else 0)
        for index in sorted(key.data for key, _ in readable):
            message = self._rollout_workers[index].recv()
            if not isinstance(message, SlotHandle):
                self._on_message(message)
            elif self._slots.accept(message):
                self._waiting.append((message, self._rollout_workers[index]))
        if self._synchronous:
            self._waiting = deque(sorted(self._waiting, key=lambda entry: entry[0].slot))
        return len(self._waiting) >= needed

    def deliver(self, agents: int, take: Callable[[Trajectories], None]) -> None:
        """Call `take` with the trajectories of up to this many agents."""
        trajectory = self._slots.trajectory(self._waiting[0][0].slot)
        width = len(trajectory[STATE])
        span = slice(self._taken, min(self._taken + agents, width))
        take(agents_of(trajectory, span))
        self._taken = span.stop % width
        if not self._taken:
            self._consumed.append(self._waiting.popleft())
            if not self._synchronous:
                self._release_slots()

    def discard(self, timeout: float) -> None:
        if self.wait(timeout):
            self.deliver(sys.maxsize, lambda _: None)

    def close(self) -> None:
        self._selector.close()

    def _release_slots(self) -> None:
        for handle, connection in self._consumed:
            connection.send(self._slots.release(handle))
        self._consumed.clear()
