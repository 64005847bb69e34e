"""One worker process, as the runner sees it."""

import asyncio
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import cloudpickle

from asyncrl.core.trajectory import FieldSpec
from asyncrl.runner.executors import worker_main
from asyncrl.runner.executors.base import Event, Ready
from asyncrl.runner.executors.stalls import StallDetector
from asyncrl.runner.jobs import Job
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.worker_status import STACK_SIGNAL, WorkerStatus
from asyncrl.system import machine
from asyncrl.system.signals import blocked_signals
from asyncrl.system.threads import environment, thread_waiting

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_DUMP_SEC = 0.3


class WorkerProcess:
    def __init__(
        self, job: Job[Any], fork: bool, patience: StallDetector, on_event: Callable[["WorkerProcess", Event], None]
    ) -> None:
        self.job, self.patience, self._on_event = job, patience, on_event
        self.ready = False
        self.excused = False
        """Its end is expected: it has said why, or was told to make way."""
        self.unclosed = range(0)
        """The envs that it has not closed."""
        self.worker_status = WorkerStatus()
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self._control, childs_end = context.Pipe()
        start_method = multiprocessing.get_start_method(allow_none=True)
        arguments = job.process, _pickled(job), job.handles, childs_end, self.worker_status, os.getpid(), start_method
        self._process = context.Process(target=worker_main.main, args=arguments, name=f"asyncrl {job.name}")
        with childs_end, _inheritance(job.process.threads, fork):
            self._process.start()
        self.pid: int = self._process.pid
        asyncio.get_running_loop().add_reader(self._control.fileno(), self._read)

    @property
    def status(self) -> int | None:
        # Exits are polled: a pipe's end would not do, since a dead worker's engines may still hold it open.
        return self._process.exitcode

    @property
    def stopped(self) -> bool:
        return machine.is_stopped(self.pid)

    def begin(self) -> None:
        with contextlib.suppress(OSError):  # it has just died, which is about to be noticed
            self._control.send(Ready())

    def send_signal(self, number: int) -> None:
        if self.status is None:
            os.kill(self.pid, number)

    def ask_to_end(self) -> None:
        self.send_signal(signal.SIGTERM)
        self.send_signal(signal.SIGCONT)

    async def describe_stall(self) -> str:
        if self.stopped:
            return "A signal from outside the run had stopped it."
        self.send_signal(STACK_SIGNAL)
        await asyncio.sleep(_DUMP_SEC)
        return self._where().lstrip() or "It gave no stack."

    def describe_exit(self, status: int) -> str:
        if status == worker_main.NO_MAIN_GUARD:
            return (
                "Each worker imports your script, and the script starts a run when it is imported. "
                'Put that call under `if __name__ == "__main__":`.'
            )
        if status == -signal.SIGKILL:
            return "It was killed by SIGKILL. If that was not you, the system may have run out of memory."
        if status < 0:
            return f"It was killed by signal {-status} ({signal.strsignal(-status)}).{self._where()}"
        return f"It exited with status {status}." if status else "It exited, or a signal from outside told it to."

    def bury(self) -> None:
        """End it and all that it started, and hear its last words."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()  # in case it had no group of its own yet
        self._process.join()
        self._read()
        asyncio.get_running_loop().remove_reader(self._control.fileno())
        self._control.close()
        self._process.close()

    def _where(self) -> str:
        return "\n".join([" It was at:", *stack]) if (stack := self.worker_status.stack()) else ""

    def _read(self) -> None:
        while True:
            try:
                if not self._control.poll():
                    return
                event = self._control.recv()
            except (EOFError, OSError):
                asyncio.get_running_loop().remove_reader(self._control.fileno())
                return
            self._on_event(self, event)


def _pickled(job: Job[Any]) -> SharedArrays:
    """Large arguments would fill the pipe to a spawned worker, and the runner would hang if it never read them."""
    data = cloudpickle.dumps(dataclasses.replace(job, handles=None, restart=None))
    shared = SharedArrays({"pickle": FieldSpec((len(data),), "uint8")})
    shared["pickle"].data[:] = data
    return shared


@contextlib.contextmanager
def _inheritance(threads: int, fork: bool) -> Iterator[None]:
    """Set up what a process started within will inherit."""
    if not fork:
        with blocked_signals():  # the tracker outlives them this way, and starting it unblocks some
            resource_tracker.ensure_running()
    # A script read from standard input names a file that does not exist, which the worker would try to import.
    main = vars(sys.modules["__main__"])
    hidden = {"__file__": main.pop("__file__")} if not Path(main.get("__file__") or ".").exists() else {}
    try:
        with blocked_signals(), environment(dict.fromkeys(_THREAD_VARIABLES, str(threads)) | thread_waiting()):
            yield
    finally:
        main.update(hidden)
