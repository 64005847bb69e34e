"""Which faults a run survives."""

from collections import defaultdict, deque

from asyncrl.runner.executors.base import SETTLE_SEC
from asyncrl.workers.component import Fault

_HOUR = 3600.0
_MOST_IN_A_ROW = 5


class Faults:
    def __init__(self, most_per_hour: int) -> None:
        self._most_per_hour = most_per_hour
        self._this_hour: deque[tuple[float, str]] = deque()
        self._in_a_row: dict[str, list[tuple[float, str]]] = defaultdict(list)
        self._unsettled: deque[tuple[float, str, Fault | float]] = deque()

    def add(self, name: str, fault: Fault, now: float) -> str | None:
        """Why the run must end, if it must."""
        self._unsettled.append((now, name, fault))
        self._this_hour.append((now, f"{name}: {fault.text}"))
        while self._this_hour[0][0] < now - _HOUR:
            self._this_hour.popleft()
        (own := self._in_a_row[name]).append((now, fault.text))
        if len(own) >= _MOST_IN_A_ROW:
            return f"{name} failed {len(own)} times with no full trajectory in between. The first time: {own[0][1]}"
        if len(self._this_hour) > (most := self._most_per_hour):
            return f"There were more faults than --max_restarts_per_hour={most}. The first, in {self._this_hour[0][1]}"
        return None

    def recover(self, name: str, now: float) -> None:
        if own := self._in_a_row.pop(name, None):
            self._unsettled.append((now, name, now - own[0][0]))

    def take_settled(self, now: float) -> list[tuple[str, Fault | float]]:
        """The faults that no stop signal has followed, and the seconds that each recovery took."""
        count = sum(at <= now - SETTLE_SEC for at, *_ in self._unsettled)
        return [self._unsettled.popleft()[1:] for _ in range(count)]
