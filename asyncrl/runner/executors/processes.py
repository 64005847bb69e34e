"""The process executor: each job runs in its own process, which is restarted if it dies or stalls."""

import asyncio
import logging
import multiprocessing
import os
from collections.abc import Callable
from dataclasses import dataclass

from asyncrl.runner.executors.base import SIGNAL_DELAY_SEC, Event, Failed, OnEvent, Ready, Started, describe_failure
from asyncrl.runner.executors.fork_server import UNKNOWN_STATUS, ForkServer
from asyncrl.runner.executors.stalls import StallDetector
from asyncrl.runner.executors.worker_process import StartMethod, WorkerProcess
from asyncrl.runner.jobs import Job
from asyncrl.system import descriptors
from asyncrl.system.heartbeat import clock
from asyncrl.system.orphans import OrphanCleaner
from asyncrl.system.signals import SAVE_SIGNAL, blocked_signals
from asyncrl.workers.component import Fault, Report, Unclosed
from asyncrl.workers.rollout import CentralRolloutSpec

logger = logging.getLogger(__name__)

_POLL_SEC = 0.1
_GRACE_SEC, _RESTART_GRACE_SEC = 5.0, 2.0
"""How long a worker gets to close its envs. At the end of a run, each env that it closes renews that time."""


@dataclass(frozen=True)
class _Restart:
    make_jobs: Callable[[], list[Job]]
    since: float


class ProcessExecutor:
    def __init__(
        self, jobs: list[Job], on_event: OnEvent, may_fork: Callable[[], bool], server: ForkServer, stall_timeout: float
    ) -> None:
        self._to_start, self._on_event, self._may_fork, self._stall_timeout = jobs, on_event, may_fork, stall_timeout
        self._workers: list[WorkerProcess] = []
        self._restarts: list[_Restart] = []
        self._training = self._stopping = False
        self._deadline = 0.0
        self._server = server
        self._server_stall: StallDetector | None = None
        self._lifeline, write_end = multiprocessing.Pipe(duplex=False)
        with write_end:
            self._lifeline_fd = descriptors.keep_from_forks(os.dup(write_end.fileno()))
        with blocked_signals():  # a worker that is stuck in a C call cannot notice that the main process was killed
            self._orphan_cleaner = OrphanCleaner("end_groups", str(_GRACE_SEC))

    async def work(self) -> None:
        self._run_due_restarts()
        while self._to_start and (method := self._start_method(self._to_start[0])):
            self._start(self._to_start.pop(0), method)
        await asyncio.sleep(_POLL_SEC / 10 if self._to_start else _POLL_SEC)
        self._check_exits()
        await self._check_stalls()

    def save(self) -> None:
        for worker in self._workers:
            if worker.job.process.saves:
                worker.send_signal(SAVE_SIGNAL)

    async def stop(self, forced: Callable[[], bool]) -> None:
        self._stopping = True
        try:
            for worker in self._workers:
                worker.terminate()
            self._deadline = clock.read() + _GRACE_SEC
            while self._workers and not forced():
                await asyncio.sleep(_POLL_SEC / 5)
                self._check_exits()
                if clock.read() > self._deadline:  # the learner takes as long as its update and its save need
                    overdue = [w for w in self._workers if w.exit_expected or not (w.job.process.saves and w.ready)]
                    self._kill(*overdue)
                    await self._check_stalls()
        finally:
            self._kill(*self._workers)
            self._orphan_cleaner.dismiss()
            self._lifeline.close()
            descriptors.close(self._lifeline_fd)

    def _start_method(self, job: Job) -> StartMethod | None:
        """None while the job waits for the fork server."""
        if self._may_fork():
            return "fork"
        if isinstance(job.spec, CentralRolloutSpec):  # it needs no torch
            return "spawn"
        self._server.start()
        if not self._server.importing:
            return self._server
        self._server_stall = self._server_stall or StallDetector("The fork server", self._stall_timeout)
        if self._server_stall.check(0, clock.read(), starting=True):
            self._server.close()
        return None

    def _start(self, job: Job, method: StartMethod) -> None:
        stall_detector = StallDetector(job.name, self._stall_timeout)
        try:
            worker = WorkerProcess(job, method, self._lifeline, stall_detector, self._on_worker_event)
        except OSError as error:
            self._to_start.clear()
            self._on_event(job.name, Failed(f"Its process could not be started.\n{describe_failure(error)}"))
            return
        self._workers.append(worker)
        self._update_orphan_cleaner()
        self._on_event(job.name, Started(worker.pid))

    def _on_worker_event(self, worker: WorkerProcess, event: Event) -> None:
        if isinstance(event, Ready):
            worker.ready = True
            if self._training:
                worker.begin()
            elif all(other.ready for other in self._workers) and not (self._to_start or self._stopping):
                self._training = True
                for other in self._workers:
                    other.begin()
                self._on_event("", Ready())
        elif isinstance(event, Unclosed):
            worker.unclosed, self._deadline = event.envs, clock.read() + _GRACE_SEC
        elif isinstance(event, Failed):
            self._on_worker_lost(worker, event.cause)
        else:
            if isinstance(event, Report) and event.final and event.reached:
                worker.exit_expected = True
            self._on_event(worker.job.name, event)

    def _check_exits(self) -> None:
        for worker in list(self._workers):
            if (status := worker.status) is not None:
                self._kill(worker)
                if not (self._stopping and (status in (0, UNKNOWN_STATUS) or not worker.ready)):
                    self._on_worker_lost(worker, worker.describe_exit(status))

    async def _check_stalls(self) -> None:
        now = clock.read()
        stuck = [w for w in self._workers if w.stall_detector.check(w.worker_status.beats, now, starting=not w.ready)]
        if not stuck:
            return
        # The others may only be waiting for a lock that this one holds.
        stuck += [w for w in self._workers if w.stopped]
        worker = min(stuck, key=lambda w: (w.job.process.saves, not w.stopped, w.stall_detector.since))
        for other in self._workers:
            if other.job.process.saves:
                other.stall_detector.since = now
        cause = f"{worker.stall_detector.describe_timeout()} {await worker.describe_stall()}"
        self._kill(worker)
        self._on_worker_lost(worker, cause)

    def _on_worker_lost(self, worker: WorkerProcess, cause: str) -> None:
        job, exit_expected, worker.exit_expected = worker.job, worker.exit_expected, True
        # Once the run is stopping, only the loss of the final save matters.
        if exit_expected or (self._stopping and not job.process.saves):
            return
        if not (self._training and job.restart):
            self._on_event(job.name, Failed(cause))
            return
        self._on_event(job.name, Fault(cause, whole_worker=True))
        self._restarts.append(_Restart(job.restart, clock.read()))
        for other in self._restart_group(job.restart):
            other.exit_expected = True
            other.terminate()

    def _run_due_restarts(self) -> None:
        for restart in list(self._restarts):
            old = self._restart_group(restart.make_jobs)
            if clock.read() - restart.since >= (_RESTART_GRACE_SEC if old else SIGNAL_DELAY_SEC):
                self._kill(*old)
                self._restarts.remove(restart)
                self._to_start += restart.make_jobs()

    def _restart_group(self, restart: Callable[[], list[Job]]) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.job.restart is restart]

    def _kill(self, *workers: WorkerProcess) -> None:
        for worker in workers:
            self._workers.remove(worker)
            worker.kill()
            if envs := worker.unclosed:
                named = f"env {envs[0]}" if len(envs) == 1 else f"envs {envs[0]} to {envs[-1]}"
                logger.warning(f"{worker.job.name} ended before it had closed {named}.")
        if workers:
            self._update_orphan_cleaner()

    def _update_orphan_cleaner(self) -> None:
        self._orphan_cleaner.set_argument(" ".join(str(worker.pid) for worker in self._workers))
