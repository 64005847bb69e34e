"""This process's signs of life, and its clock of the time that it was able to run."""

import threading
import time

_LONGEST_GAP_SEC = 1.0
_beats = memoryview(bytearray(8)).cast("q")


def beat() -> None:
    """Call this between the parts of any long work. A process that stops calling it counts as stuck."""
    _beats[0] += 1


def beats() -> int:
    return _beats[0]


def count_beats_in(cell: memoryview) -> None:
    global _beats
    _beats = cell


class Clock:
    """Seconds, without those that the process spent stopped, frozen or asleep.

    Some thread must read it several times a second. A longer gap counts only as far as the process used the CPU in it.
    """

    def __init__(self) -> None:
        self.held = False
        """While this is set, no time counts."""
        self._seconds, self._at, self._cpu = 0.0, time.monotonic(), time.process_time()
        self._lock = threading.RLock()  # signal handlers read it too

    def read(self) -> float:
        with self._lock:
            now, cpu = time.monotonic(), time.process_time()
            gap, used = now - self._at, max(cpu - self._cpu, 0)
            self._at, self._cpu = now, cpu
            if not self.held:
                self._seconds += gap if gap < _LONGEST_GAP_SEC else min(gap, used)
            return self._seconds


clock = Clock()
