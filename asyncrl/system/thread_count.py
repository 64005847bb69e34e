"""Fewer compute threads while other programs have some of the cores.

Threads meet after every operation, so one that waits for a core holds up all the others.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from asyncrl.system import machine
from asyncrl.system.heartbeat import clock

_WINDOW_SEC, _RETRY_SEC = 0.5, 10.0
_TOLERATED = 0.4
"""Threads that may be waiting, on average. One that shares its core with a busy program waits half of the time."""


class ThreadCount:
    """Drops as many threads as are waiting for a core, and tries all of them again now and then."""

    def __init__(self, most: int) -> None:
        self._most = self._count = most
        self._since, self._waited, self._lowered_at = -math.inf, 0.0, 0.0

    @contextmanager
    def adapting(self) -> Iterator[None]:
        yield
        now = clock.read()
        if now - self._since < _WINDOW_SEC:
            return
        waited, count = machine.seconds_waited_for_cores(), self._count
        waiting = (waited - self._waited) / (now - self._since)
        self._since, self._waited = now, waited
        if waiting > _TOLERATED and count > 1:
            count, self._lowered_at = max(count - math.ceil(waiting - _TOLERATED), 1), now
        elif now - self._lowered_at >= _RETRY_SEC:
            count = self._most
        if count != self._count:
            self._count = count
            torch.set_num_threads(count)
