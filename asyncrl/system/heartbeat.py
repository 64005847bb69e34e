"""This process's heartbeat counter, and a clock that excludes the time for which the process was suspended."""

import threading
import time

_MAX_GAP_SEC = 1.0
_beats = memoryview(bytearray(8)).cast("q")


def beat() -> None:
    """Call this regularly during long work. A process that stops calling it counts as stalled."""
    _beats[0] += 1


def beats() -> int:
    return _beats[0]


def count_beats_in(counter: memoryview) -> None:
    global _beats
    _beats = counter


class Clock:
    """Counts seconds, except those for which the process was stopped or frozen, or the machine was asleep.

    Some thread must read the clock several times a second. A longer gap counts only up to the CPU time used in it.
    """

    def __init__(self) -> None:
        self.held = False
        """While this is set, no time counts."""
        self._seconds, self._last_read, self._last_cpu = 0.0, time.monotonic(), time.process_time()
        self._lock = threading.RLock()  # signal handlers read it too

    def read(self) -> float:
        with self._lock:
            now, cpu = time.monotonic(), time.process_time()
            gap, used = now - self._last_read, max(cpu - self._last_cpu, 0)
            self._last_read, self._last_cpu = now, cpu
            if not self.held:
                self._seconds += gap if gap < _MAX_GAP_SEC else min(gap, used)
            return self._seconds


clock = Clock()
