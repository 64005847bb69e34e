"""What the supervisor asks of a placement."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from asyncrl.core.errors import RunError, SettingsError
from asyncrl.workers.component import Message

SETTLE_SEC = 0.5
"""A signal to every process may end an engine or a worker this long before the runner hears it. That is no fault."""
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cublas_status_alloc_failed")


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Ready:
    """From a worker: it is built. From a crew: all are, and training begins."""


@dataclass(frozen=True)
class Failed:
    cause: str
    error: BaseException | None = None
    """The exception itself, if it was raised in this process."""


Event = Message | Started | Ready | Failed
OnEvent = Callable[[str, Event], None]
"""Takes a job's name and what it said."""


class Executor(Protocol):
    """The components of a run, placed somewhere. What they say goes to an `OnEvent`."""

    async def work(self) -> None:
        """Let the run go on for a moment. The first calls start it."""

    def save(self) -> None:
        """Have the learner save, and go on."""

    async def stop(self, forced: Callable[[], bool]) -> None:
        """Have the learner save, unless `forced`, and end everything."""


def describe_failure(error: BaseException) -> str:
    """Our own errors explain themselves. Any other needs its traceback."""
    if isinstance(error, RunError | SettingsError):
        return str(error)
    text, said = "".join(traceback.format_exception(error)).rstrip(), str(error).lower()
    if isinstance(error, MemoryError) or any(words in said for words in _OUT_OF_MEMORY):
        where = "The GPU" if any(name in said for name in ("cuda", "cublas", "mps")) else "The machine"
        text += (
            f"\n{where} is out of memory. Lower --batch_size, --circular_buffer_size, --num_envs or "
            "--policy_workers_per_policy, or use smaller layers."
        )
    return text
