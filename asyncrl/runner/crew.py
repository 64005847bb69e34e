"""What the supervisor asks of a placement."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from asyncrl.errors import RunError, SettingsError
from asyncrl.workers.component import Message


@dataclass(frozen=True)
class Ready:
    """From a worker: it is built. From a crew: all are, and training begins."""


@dataclass(frozen=True)
class Failed:
    cause: str
    error: BaseException | None = None
    """The exception itself, if it was raised in this process."""


Event = Message | Ready | Failed
OnEvent = Callable[[str, Event], None]
"""Takes a job's name and what it said."""


class Crew(Protocol):
    """The components of a run, placed somewhere. What they say goes to an `OnEvent`."""

    async def work(self) -> None:
        """Let the run go on for a moment. The first calls start it."""

    async def stop(self, forced: Callable[[], bool]) -> None:
        """Have the learner save, unless `forced`, and end everything."""


def describe_failure(error: BaseException) -> str:
    """Our own errors explain themselves. Any other needs its traceback."""
    own = isinstance(error, RunError | SettingsError)
    return str(error) if own else "".join(traceback.format_exception(error)).rstrip()
