"""CPU and memory use of this process and its descendants, engines included."""

import contextlib
import time

import psutil


class ResourceMeter:
    def __init__(self) -> None:
        self._cpu_seconds: dict[psutil.Process, float] = {}
        self._at: float | None = None

    def read(self) -> dict[str, float | None]:
        """`cpu_percent` is since the last read, with 100 for each busy core. Shared memory is counted once."""
        current = psutil.Process()
        cpu_seconds, memory = {}, 0
        for process in (current, *current.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                cpu_seconds[process] = sum(process.cpu_times()[:2])
                info = process.memory_full_info()
                memory += getattr(info, "pss", info.uss)
        now = time.monotonic()
        used = sum(seconds - self._cpu_seconds.get(process, 0.0) for process, seconds in cpu_seconds.items())
        percent = None if self._at is None else 100 * used / (now - self._at)
        self._cpu_seconds, self._at = cpu_seconds, now
        return {"cpu_percent": percent, "memory_mib": memory / 2**20}
