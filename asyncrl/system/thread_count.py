"""Fewer compute threads while other programs have some of the cores.

Threads synchronise after every operation, so one that waits for a core holds up all the others.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from asyncrl.system import machine
from asyncrl.system.heartbeat import clock

_WINDOW_SEC, _RETRY_SEC = 0.5, 10.0
_MAX_WAITING = 0.4
"""The mean number of waiting threads that is tolerated. A thread that shares a busy core waits half of the time."""


class ThreadCount:
    """Drops as many threads as are waiting for a core, and periodically retries the full count."""

    def __init__(self, max_threads: int) -> None:
        self._max_threads = self._count = max_threads
        self._window_start, self._waited, self._lowered_at = -math.inf, 0.0, 0.0

    @contextmanager
    def adapting(self) -> Iterator[None]:
        yield
        now = clock.read()
        if now - self._window_start < _WINDOW_SEC:
            return
        waited, count = machine.seconds_waited_for_cores(), self._count
        waiting = (waited - self._waited) / (now - self._window_start)
        self._window_start, self._waited = now, waited
        if waiting > _MAX_WAITING and count > 1:
            count, self._lowered_at = max(count - math.ceil(waiting - _MAX_WAITING), 1), now
        elif now - self._lowered_at >= _RETRY_SEC:
            count = self._max_threads
        if count != self._count:
            self._count = count
            torch.set_num_threads(count)
