"""The limits on restarts: which faults a run survives."""

from collections import defaultdict, deque

from asyncrl.runner.executors.base import SIGNAL_DELAY_SEC
from asyncrl.workers.component import Fault

_HOUR = 3600.0
_MAX_CONSECUTIVE_FAULTS = 5


class FaultTracker:
    def __init__(self, max_per_hour: int) -> None:
        self._max_per_hour = max_per_hour
        self._this_hour: deque[tuple[float, str]] = deque()
        self._consecutive: dict[str, list[tuple[float, str]]] = defaultdict(list)
        self._unconfirmed: deque[tuple[float, str, Fault | float]] = deque()

    def add(self, name: str, fault: Fault, now: float) -> str | None:
        """Record a fault. Returns an error message if the run must end."""
        self._unconfirmed.append((now, name, fault))
        self._this_hour.append((now, f"{name}: {fault.text}"))
        while self._this_hour[0][0] < now - _HOUR:
            self._this_hour.popleft()
        streak = self._consecutive[name]
        streak.append((now, fault.text))
        if len(streak) >= _MAX_CONSECUTIVE_FAULTS:
            first = streak[0][1]
            return f"{name} failed {len(streak)} times with no full trajectory in between. The first time: {first}"
        if len(self._this_hour) > self._max_per_hour:
            first = self._this_hour[0][1]
            return f"There were more faults than --max_restarts_per_hour={self._max_per_hour}. The first, in {first}"
        return None

    def recover(self, name: str, now: float) -> None:
        if streak := self._consecutive.pop(name, None):
            self._unconfirmed.append((now, name, now - streak[0][0]))

    def take_confirmed(self, now: float) -> list[tuple[str, Fault | float]]:
        """Pop the faults, and the recovery times in seconds, that are too old to be the effect of a stop signal."""
        count = sum(at <= now - SIGNAL_DELAY_SEC for at, *_ in self._unconfirmed)
        return [self._unconfirmed.popleft()[1:] for _ in range(count)]
