"""How full slots reach the learner, and when they go back."""

import selectors
import sys
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from asyncrl.core.trajectory import STATE, agents_of
from asyncrl.shared_mem.slots import SlotHandle, Slots

Trajectory = dict[str, np.ndarray]


class TrajectoryReceiver:
    """Hands out trajectories no faster than they are asked for, so the learner never holds a second copy of a slot.

    In `synchronous`, a round is one slot from every group. It is handed out in the order of the groups, not of their
    arrival, and goes back only when more is asked for, by which time the learner has published its new weights.
    """

    def __init__(
        self,
        slots: Slots,
        samplers: list[Connection],
        synchronous: bool,
        on_other: Callable[[Any], None] = lambda _: None,
    ) -> None:
        self._slots, self._samplers, self._synchronous = slots, samplers, synchronous
        self._on_other = on_other
        self._selector = selectors.DefaultSelector()
        for index, sampler in enumerate(samplers):
            self._selector.register(sampler, selectors.EVENT_READ, index)
        self._waiting: deque[tuple[SlotHandle, Connection]] = deque()
        self._spent: list[tuple[SlotHandle, Connection]] = []
        self._taken = 0

    @property
    def midway(self) -> bool:
        """Whether part of a slot, or of a round, has been handed out and the rest has not."""
        return bool(self._taken or (self._spent and self._waiting))

    def wait(self, timeout: float) -> bool:
        """Whether there is something to hand out."""
        if self.midway:
            return True
        self._give_back()
        needed = self._slots.groups if self._synchronous else 1
        for index in sorted(key.data for key, _ in self._selector.select(timeout * (len(self._waiting) < needed))):
            message = self._samplers[index].recv()
            if not isinstance(message, SlotHandle):
                self._on_other(message)
            elif self._slots.accept(message):
                self._waiting.append((message, self._samplers[index]))
        if self._synchronous:
            self._waiting = deque(sorted(self._waiting, key=lambda entry: entry[0].slot))
        return len(self._waiting) >= needed

    def deliver(self, agents: int, take: Callable[[Trajectory], None]) -> None:
        """Call `take` with the trajectories of up to this many agents."""
        trajectory = self._slots.trajectory(self._waiting[0][0].slot)
        width = len(trajectory[STATE])
        span = slice(self._taken, min(self._taken + agents, width))
        take(agents_of(trajectory, span))
        self._taken = span.stop % width
        if not self._taken:
            self._spent.append(self._waiting.popleft())
            if not self._synchronous:
                self._give_back()

    def discard(self, timeout: float) -> None:
        if self.wait(timeout):
            self.deliver(sys.maxsize, lambda _: None)

    def close(self) -> None:
        self._selector.close()

    def _give_back(self) -> None:
        for handle, sampler in self._spent:
            sampler.send(self._slots.release(handle))
        self._spent.clear()
