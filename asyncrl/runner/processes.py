"""Process placement: each job in a process of its own."""

import asyncio
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import cloudpickle

from asyncrl.runner import child
from asyncrl.runner.crew import Failed, OnEvent, Ready
from asyncrl.runner.jobs import Job
from asyncrl.threads import environment, thread_waiting
from asyncrl.workers.component import Component, Report

_POLL_SEC = 0.1
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass
class _Worker:
    job: Job
    process: BaseProcess
    control: Connection
    ready: bool = False
    explained: bool = False
    """It has said why it ends."""
    gone: bool = False


class ProcessCrew:
    def __init__(self, jobs: list[Job], on_event: OnEvent, fork: bool) -> None:
        self._jobs, self._on_event = jobs, on_event
        self._context: Any = multiprocessing.get_context("fork" if fork else "spawn")
        self._workers: list[_Worker] = []
        self._stopping = False

    async def work(self) -> None:
        if not self._workers:
            for job in self._jobs:
                self._start(job)
        await asyncio.sleep(_POLL_SEC)
        self._notice_exits()

    async def stop(self, forced: Callable[[], bool]) -> None:
        self._stopping = True
        try:
            for worker in self._alive():
                worker.process.terminate()
            deadline = time.monotonic() + child.GRACE_SEC
            while self._alive() and not forced():
                await asyncio.sleep(_POLL_SEC / 5)
                self._notice_exits()
                if time.monotonic() > deadline:  # the learner takes as long as its update and its save need
                    for worker in self._alive():
                        if not (worker.job.saves and worker.ready and not worker.explained):
                            self._bury(worker)
        finally:
            for worker in self._alive():
                self._bury(worker)

    def _alive(self) -> list[_Worker]:
        return [worker for worker in self._workers if not worker.gone]

    def _start(self, job: Job) -> None:
        control, childs_end = self._context.Pipe()
        arguments = dataclasses.replace(job, build=Component), cloudpickle.dumps(job.build), childs_end, os.getpid()
        process = self._context.Process(target=child.main, args=arguments, name=f"asyncrl {job.name}")
        with childs_end, _inheritance(job.threads):
            process.start()
        worker = _Worker(job, process, control)
        self._workers.append(worker)
        asyncio.get_running_loop().add_reader(control.fileno(), self._read, worker)

    def _read(self, worker: _Worker) -> None:
        while True:
            try:
                if not worker.control.poll():
                    return
                event = worker.control.recv()
            except (EOFError, OSError):
                asyncio.get_running_loop().remove_reader(worker.control.fileno())
                return
            if isinstance(event, Ready):
                worker.ready = True
                if all(other.ready for other in self._workers) and not self._stopping:
                    self._begin()
                continue
            worker.explained |= isinstance(event, Failed) or (isinstance(event, Report) and bool(event.reached))
            self._on_event(worker.job.name, event)

    def _begin(self) -> None:
        for worker in self._alive():
            with contextlib.suppress(OSError):  # it has just died, which is about to be noticed
                worker.control.send(Ready())
        self._on_event("", Ready())

    def _notice_exits(self) -> None:
        # Exits are polled: a pipe's end would not do, since a dead worker's engines may still hold it open.
        for worker in self._alive():
            if (status := worker.process.exitcode) is not None:
                self._bury(worker)
                # Once stopping, only the loss of the final save matters.
                expected = self._stopping and (status == 0 or not worker.job.saves or not worker.ready)
                if not (worker.explained or expected):
                    self._on_event(worker.job.name, Failed(_describe_exit(status)))

    def _bury(self, worker: _Worker) -> None:
        """End the worker and all that it started, and hear its last words."""
        worker.gone = True
        assert worker.process.pid is not None
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.process.pid, signal.SIGKILL)
        worker.process.kill()  # in case it had no group of its own yet
        worker.process.join()
        worker.process.close()
        self._read(worker)
        asyncio.get_running_loop().remove_reader(worker.control.fileno())
        worker.control.close()


def _describe_exit(status: int) -> str:
    if status == child.NO_MAIN_GUARD:
        return (
            "Each worker imports your script, and the script starts a run when it is imported. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    if status == -signal.SIGKILL:
        return "It was killed by SIGKILL. If that was not you, the system may have run out of memory."
    if status < 0:
        return f"It was killed by signal {-status} ({signal.strsignal(-status)})."
    return f"It exited with status {status}." if status else "It was told to stop by a signal from outside the run."


@contextlib.contextmanager
def _inheritance(threads: int) -> Iterator[None]:
    """Set up what a process started within will inherit."""
    resource_tracker.ensure_running()  # starting it later would unblock the signals
    # A script read from standard input names a file that does not exist, which the worker would try to import.
    main = vars(sys.modules["__main__"])
    hidden = {"__file__": main.pop("__file__")} if not Path(main.get("__file__") or ".").exists() else {}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, child.STOP_SIGNALS)  # until the worker has its handlers
    try:
        with environment(dict.fromkeys(_THREAD_VARIABLES, str(threads)) | thread_waiting()):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        main.update(hidden)
