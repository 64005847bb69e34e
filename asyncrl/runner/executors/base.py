"""The interface of an executor, and the events that it sends to the supervisor."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from asyncrl.core.errors import RunError, SettingsError
from asyncrl.workers.component import Message

SIGNAL_DELAY_SEC = 0.5
"""A signal to all processes may end an engine or worker this long before it reaches the main process: not a fault."""
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cublas_status_alloc_failed")


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Ready:
    """From a worker: its component is built. From an executor: all components are built, and training begins."""


@dataclass(frozen=True)
class Failed:
    cause: str
    error: BaseException | None = None
    """The exception itself, if it was raised in this process."""


Event = Message | Started | Ready | Failed
OnEvent = Callable[[str, Event], None]
"""Takes a job's name and an event from that job."""


class Executor(Protocol):
    """Runs the components of a run, and passes their messages to an `OnEvent`."""

    async def work(self) -> None:
        """Advance the run for a short time. The first calls start the components."""

    def save(self) -> None:
        """Ask the learner to save and keep training."""

    async def stop(self, forced: Callable[[], bool]) -> None:
        """Ask the learner to save, unless `forced`, and stop every component."""


def describe_failure(error: BaseException) -> str:
    """The message of an asyncrl error, or the traceback of any other."""
    if isinstance(error, RunError | SettingsError):
        return str(error)
    text, message = "".join(traceback.format_exception(error)).rstrip(), str(error).lower()
    if isinstance(error, MemoryError) or any(phrase in message for phrase in _OUT_OF_MEMORY):
        where = "The GPU" if any(name in message for name in ("cuda", "cublas", "mps")) else "The machine"
        text += (
            f"\n{where} is out of memory. Lower --batch_size, --circular_buffer_size, --num_envs or "
            "--policy_workers_per_policy, or use smaller layers."
        )
    return text
