"""One worker process, as the main process sees it."""

import asyncio
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import cloudpickle

from asyncrl.core.trajectory import FieldSpec
from asyncrl.runner.executors import worker_main
from asyncrl.runner.executors.base import Event, Ready
from asyncrl.runner.executors.fork_server import UNKNOWN_STATUS, ForkServer
from asyncrl.runner.executors.stalls import StallDetector
from asyncrl.runner.jobs import Job
from asyncrl.shared_mem.arrays import SharedArrays
from asyncrl.shared_mem.worker_status import STACK_SIGNAL, WorkerStatus
from asyncrl.system import machine
from asyncrl.system.signals import blocked_signals
from asyncrl.system.threads import environment, worker_thread_env

_DUMP_SEC = 0.3

StartMethod = Literal["fork", "spawn"] | ForkServer


class WorkerProcess:
    def __init__(
        self,
        job: Job[Any],
        method: StartMethod,
        lifeline: Connection,
        stall_detector: StallDetector,
        on_event: Callable[["WorkerProcess", Event], None],
    ) -> None:
        self.job, self.stall_detector, self._on_event = job, stall_detector, on_event
        self.ready = False
        self.exit_expected = False
        """The worker has reported why it exits, or was terminated for a restart."""
        self.unclosed = range(0)
        """The envs that the worker has not closed."""
        self.worker_status = WorkerStatus()
        fork = method == "fork"
        context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self._control, child_end = context.Pipe()
        start_method = multiprocessing.get_start_method(allow_none=True)
        parent = worker_main.MainProcess(os.getpid(), lifeline)
        arguments = job.process, _pickled(job), job.handles, child_end, self.worker_status, parent, start_method
        self._process = context.Process(target=worker_main.main, args=arguments, name=f"asyncrl {job.name}")
        with child_end, _inherited_state(job.process.threads, fork):
            if isinstance(method, ForkServer) and (forked := method.fork(self._process)):
                self._process = forked
            else:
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
        with contextlib.suppress(OSError):  # the worker has just died, and the next poll will see that
            self._control.send(Ready())

    def send_signal(self, number: int) -> None:
        if self.status is None:
            os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)
        self.send_signal(signal.SIGCONT)

    async def describe_stall(self) -> str:
        if self.stopped:
            return "A signal from outside the run had stopped it."
        self.send_signal(STACK_SIGNAL)
        await asyncio.sleep(_DUMP_SEC)
        return self._describe_stack().lstrip() or "It gave no stack."

    def describe_exit(self, status: int) -> str:
        if status == worker_main.NO_MAIN_GUARD:
            return (
                "Each worker imports your script, and the script starts a run when it is imported. "
                'Put that call under `if __name__ == "__main__":`.'
            )
        if status == UNKNOWN_STATUS:
            return f"It ended after the fork server had, so its exit status is unknown.{self._describe_stack()}"
        if status == -signal.SIGKILL:
            return "It was killed by SIGKILL. If that was not you, the system may have run out of memory."
        if status < 0:
            return f"It was killed by signal {-status} ({signal.strsignal(-status)}).{self._describe_stack()}"
        return f"It exited with status {status}." if status else "It exited, or a signal from outside told it to."

    def kill(self) -> None:
        """Kill the process group, reap the worker and drain its pipe."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()  # in case it had no group of its own yet
        self._process.join()
        self._read()
        asyncio.get_running_loop().remove_reader(self._control.fileno())
        self._control.close()
        self._process.close()

    def _describe_stack(self) -> str:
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
    """Large arguments would fill the pipe to a spawned worker, and block the parent if it never read them."""
    data = cloudpickle.dumps(dataclasses.replace(job, handles=None, restart=None))
    shared = SharedArrays({"pickle": FieldSpec((len(data),), "uint8")})
    shared["pickle"].data[:] = data
    return shared


@contextlib.contextmanager
def _inherited_state(threads: int, fork: bool) -> Iterator[None]:
    """Set up the signal mask and the environment that a new worker inherits."""
    if not fork:
        with blocked_signals():  # so that the tracker survives them; starting it unblocks some
            resource_tracker.ensure_running()
    # A script read from standard input names a file that does not exist, which the worker would try to import.
    main = vars(sys.modules["__main__"])
    hidden = {"__file__": main.pop("__file__")} if not Path(main.get("__file__") or ".").exists() else {}
    try:
        with blocked_signals(), environment(worker_thread_env(threads)):
            yield
    finally:
        main.update(hidden)
