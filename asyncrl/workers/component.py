"""The interface of a component, and the messages that it sends to the main process."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

_BUSY_EVERY_SEC = 1.0


@dataclass(frozen=True)
class Report:
    """The learner's metrics. The last one of a run is `final`, and comes after its checkpoint."""

    values: dict[str, Any]
    final: bool = False
    reached: str | None = None
    """Why this learner is done: the name of a limit, or "stopped" if another rank has stopped."""
    curve_point: bool = False
    """Whether the run's progress calls for a record of these values."""


@dataclass(frozen=True)
class Busy:
    """How long each stage of one worker was busy, out of `elapsed` seconds."""

    seconds: dict[str, float]
    elapsed: float


@dataclass(frozen=True)
class Fault:
    """An env, or a whole worker, broke and is being rebuilt."""

    text: str
    whole_worker: bool = False


@dataclass(frozen=True)
class Healthy:
    """A worker has completed its first trajectory or evaluation since it started or had a fault."""


@dataclass(frozen=True)
class Unclosed:
    """The envs of a worker that have yet to be closed."""

    envs: range


@dataclass(frozen=True)
class LogMessage:
    """From the logger of a worker process."""

    level: int
    text: str


@dataclass(frozen=True)
class Evaluated:
    """The scores of some weights, and the state of training when they were taken."""

    training: dict[str, Any]
    scores: dict[str, Any]


@dataclass(frozen=True)
class Games:
    """Game counts since the last such message, by player, opponent and result (1, 0.5 or 0)."""

    results: Mapping[tuple[str, str, float], int]


Message = Report | Busy | Fault | Healthy | Unclosed | LogMessage | Evaluated | Games
Emit = Callable[[Message], None]


class Component(ABC):
    """A plain object that does its work a step at a time, in a process of its own or in a loop with others."""

    finished = False

    @abstractmethod
    def step(self, timeout: float) -> None:
        """Do one piece of work, waiting up to `timeout` seconds for some."""

    def save(self) -> None:  # noqa: B027
        """Save now, between two steps."""

    def finish(self) -> None:  # noqa: B027
        """Called after the last step, unless this component failed."""

    def close(self) -> None:  # noqa: B027
        """Release resources. Always called, also after a failure."""


Handles = TypeVar("Handles")


class ComponentSpec(ABC, Generic[Handles]):
    """A picklable description of a component. `Handles` are what it shares with other processes."""

    @abstractmethod
    def build(self, handles: Handles, emit: Emit) -> Component: ...


class StageTimer:
    """Adds up the time that a worker spends in each stage, and reports it periodically."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._seconds: dict[str, float] = defaultdict(float)
        self._since: float | None = None

    def add(self, stage: str, started: float) -> None:
        """Count the time from `started`, a reading of `time.perf_counter`, until now."""
        now = time.perf_counter()
        self._seconds[stage] += now - started
        if self._since is None:
            self._since = started
        elif now - self._since >= _BUSY_EVERY_SEC:
            self.flush()

    def flush(self) -> None:
        if self._since is not None:
            now = time.perf_counter()
            self._emit(Busy(dict(self._seconds), now - self._since))
            self._seconds, self._since = defaultdict(float, dict.fromkeys(self._seconds, 0.0)), now
