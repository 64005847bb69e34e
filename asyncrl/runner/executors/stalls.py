"""Stall detection: telling a slow worker from a stuck one by its heartbeats."""

import contextvars
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asyncrl.shared_mem.worker_status import STACK_SIGNAL
from asyncrl.system import heartbeat

logger = logging.getLogger(__name__)

_SLOW_STEP_SEC, _SLOW_START_SEC, _WARN_EVERY_SEC = 10.0, 30.0, 600.0
_POLL_SEC, _INTERRUPT_TIMEOUT_SEC = 0.2, 5.0
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydev", "debugpy")


class StallDetector:
    """Follows the heartbeats of one worker. A `timeout` of 0 means no limit."""

    def __init__(self, name: str, timeout: float) -> None:
        self.name, self._timeout = name, timeout
        self.since = self._created_at = heartbeat.clock.read()
        """The time of the last heartbeat."""
        self._beats, self._warned_at = 0, -_WARN_EVERY_SEC

    def check(self, beats: int, now: float, starting: bool = False) -> bool:
        """Warn if the worker is slow, and return whether it is stuck."""
        if beats != self._beats:
            self._beats, self.since = beats, now
        quiet, waited = now - self.since, now - (self._created_at if starting else self.since)
        slow = waited >= (_SLOW_START_SEC if starting else _SLOW_STEP_SEC) or 0 < self._timeout / 2 <= quiet
        if slow and now - self._warned_at >= _WARN_EVERY_SEC:
            self._warned_at = now
            message = f"{self.name} is slow: {'its start' if starting else 'a step'} has taken {waited:.0f} s."
            if self._timeout > 0:
                message += f" It counts as stuck if one call takes --stall_timeout_sec={self._timeout:g}."
            logger.warning(message)
        return 0 < self._timeout <= quiet

    def describe_timeout(self) -> str:
        return f"It was stuck in one call for longer than --stall_timeout_sec={self._timeout:g}."


class Stuck(Exception):
    """Raised in the call that is stuck, so that its traceback shows where."""


class Abandoned(BaseException):
    """Raised in a slow call that a stop need not wait for."""


class Watchdog:
    """Watches work that runs in the main process, and so cannot be killed. Close it before any fork.

    When `should_abandon` returns true, `Abandoned` is raised in the watched call.
    """

    def __init__(self, timeout: float, should_abandon: Callable[[], bool] = lambda: False) -> None:
        self.detector, self._should_abandon = StallDetector("", timeout), should_abandon
        self._watched: threading.Thread | None = None
        self._starting = False
        self._stuck_at: int | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._watch,), name="asyncrl watchdog", daemon=True
        )
        self._thread.start()

    @contextmanager
    def watching(self, starting: bool) -> Iterator[None]:
        """Only the main thread can be interrupted. In any other, a stall is just reported."""
        main = threading.current_thread() is threading.main_thread()
        before = signal.signal(STACK_SIGNAL, self._interrupt) if main else None
        heartbeat.beat()
        self._watched, self._starting = threading.current_thread(), starting
        try:
            yield
        finally:
            self._watched = None
            if main:
                signal.signal(STACK_SIGNAL, before or signal.SIG_DFL)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        tried: tuple[int, float] | None = None
        while not self._closed.wait(_POLL_SEC):
            now, thread, beats = heartbeat.clock.read(), self._watched, heartbeat.beats()
            frame = sys._current_frames().get(thread.ident or 0) if thread else None
            modules = (str(f.f_globals.get("__name__")) for f, _ in traceback.walk_stack(frame))
            if not frame or any(name.startswith(_DEBUGGERS) for name in modules):
                self.detector.since = now
                continue
            stuck = self.detector.check(beats, now, self._starting)
            interrupt = stuck or self._should_abandon()
            if not (interrupt and thread and thread.ident and thread is threading.main_thread()):
                continue
            if not (stuck and tried and tried[0] == beats):
                tried, self._stuck_at = ((beats, now), beats) if stuck else (None, None)
                signal.pthread_kill(thread.ident, STACK_SIGNAL)
            elif now - tried[1] >= _INTERRUPT_TIMEOUT_SEC:
                logger.error(
                    f"{self.detector.name} failed. It is stuck in a call that cannot be interrupted, so the program "
                    f"ends here, with no new checkpoint. It is at:\n{''.join(traceback.format_stack(frame)).rstrip()}"
                )
                os._exit(1)

    def _interrupt(self, *_: Any) -> None:
        stuck = self._stuck_at == heartbeat.beats()
        if self._watched and (stuck or self._should_abandon()):
            heartbeat.beat()
            self.detector.since = heartbeat.clock.read()
            raise Stuck(self.detector.describe_timeout()) if stuck else Abandoned
