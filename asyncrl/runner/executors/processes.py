"""Process placement: each job in a process of its own, which is replaced if it dies or is stuck."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from asyncrl.runner.executors.base import SETTLE_SEC, Event, Failed, OnEvent, Ready, Started, describe_failure
from asyncrl.runner.executors.stalls import StallDetector
from asyncrl.runner.executors.worker_process import WorkerProcess
from asyncrl.runner.jobs import Job
from asyncrl.system.heartbeat import clock
from asyncrl.system.orphans import OrphanCleaner
from asyncrl.system.signals import SAVE_SIGNAL, blocked_signals
from asyncrl.workers.component import Fault, Report, Unclosed

logger = logging.getLogger(__name__)

_POLL_SEC = 0.1
_GRACE_SEC, _GRACE_BEFORE_A_RESTART_SEC = 5.0, 2.0
"""How long a worker gets to close its envs. At the end of a run, each env that it closes renews that time."""


@dataclass(frozen=True)
class _Restart:
    make_jobs: Callable[[], list[Job]]
    since: float


class ProcessExecutor:
    def __init__(self, jobs: list[Job], on_event: OnEvent, may_fork: Callable[[], bool], stall_timeout: float) -> None:
        self._unstarted, self._on_event, self._may_fork, self._stall_timeout = jobs, on_event, may_fork, stall_timeout
        self._workers: list[WorkerProcess] = []
        self._restarts: list[_Restart] = []
        self._begun = self._stopping = False
        self._deadline = 0.0
        with blocked_signals():  # a worker that is stuck in a C call cannot notice that the runner was killed
            self._janitor = OrphanCleaner("end_groups", str(_GRACE_SEC))

    async def work(self) -> None:
        self._restart_those_due()
        while self._unstarted:
            self._start(self._unstarted.pop(0))
        await asyncio.sleep(_POLL_SEC)
        self._notice_exits()
        await self._notice_a_stall()

    def save(self) -> None:
        for worker in self._workers:
            if worker.job.process.saves:
                worker.send_signal(SAVE_SIGNAL)

    async def stop(self, forced: Callable[[], bool]) -> None:
        self._stopping = True
        try:
            for worker in self._workers:
                worker.ask_to_end()
            self._deadline = clock.read() + _GRACE_SEC
            while self._workers and not forced():
                await asyncio.sleep(_POLL_SEC / 5)
                self._notice_exits()
                if clock.read() > self._deadline:  # the learner takes as long as its update and its save need
                    self._bury(*(w for w in self._workers if w.excused or not (w.job.process.saves and w.ready)))
                    await self._notice_a_stall()
        finally:
            self._bury(*self._workers)
            self._janitor.dismiss()

    def _start(self, job: Job) -> None:
        patience = StallDetector(job.name, self._stall_timeout)
        try:
            worker = WorkerProcess(job, self._may_fork(), patience, self._hear)
        except OSError as error:
            self._unstarted.clear()
            self._on_event(job.name, Failed(f"Its process could not be started.\n{describe_failure(error)}"))
            return
        self._workers.append(worker)
        self._tell_the_janitor()
        self._on_event(job.name, Started(worker.pid))

    def _hear(self, worker: WorkerProcess, event: Event) -> None:
        if isinstance(event, Ready):
            worker.ready = True
            if self._begun:
                worker.begin()
            elif all(other.ready for other in self._workers) and not self._stopping:
                self._begun = True
                for other in self._workers:
                    other.begin()
                self._on_event("", Ready())
        elif isinstance(event, Unclosed):
            worker.unclosed, self._deadline = event.envs, clock.read() + _GRACE_SEC
        elif isinstance(event, Failed):
            self._lose(worker, event.cause)
        else:
            worker.excused |= isinstance(event, Report) and event.final and bool(event.reached)
            self._on_event(worker.job.name, event)

    def _notice_exits(self) -> None:
        for worker in list(self._workers):
            if (status := worker.status) is not None:
                self._bury(worker)
                if not (self._stopping and (status == 0 or not worker.ready)):
                    self._lose(worker, worker.describe_exit(status))

    async def _notice_a_stall(self) -> None:
        now = clock.read()
        stuck = [w for w in self._workers if w.patience.lost(w.worker_status.beats, now, starting=not w.ready)]
        if not stuck:
            return
        # The others may only be waiting for a lock that this one holds.
        stuck += [w for w in self._workers if w.stopped]
        worker = min(stuck, key=lambda w: (w.job.process.saves, not w.stopped, w.patience.since))
        for other in self._workers:
            if other.job.process.saves:
                other.patience.since = now
        cause = f"{worker.patience.verdict()} {await worker.describe_stall()}"
        self._bury(worker)
        self._lose(worker, cause)

    def _lose(self, worker: WorkerProcess, cause: str) -> None:
        job, excused, worker.excused = worker.job, worker.excused, True
        if excused or (
            self._stopping and not job.process.saves
        ):  # once stopping, only the loss of the final save matters
            return
        if not (self._begun and job.restart):
            self._on_event(job.name, Failed(cause))
            return
        self._on_event(job.name, Fault(cause, whole_worker=True))
        self._restarts.append(_Restart(job.restart, clock.read()))
        for other in self._sharing(job.restart):
            other.excused = True
            other.ask_to_end()

    def _restart_those_due(self) -> None:
        for restart in list(self._restarts):
            old = self._sharing(restart.make_jobs)
            if clock.read() - restart.since >= (_GRACE_BEFORE_A_RESTART_SEC if old else SETTLE_SEC):
                self._bury(*old)
                self._restarts.remove(restart)
                self._unstarted += restart.make_jobs()

    def _sharing(self, restart: Callable[[], list[Job]]) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.job.restart is restart]

    def _bury(self, *workers: WorkerProcess) -> None:
        for worker in workers:
            self._workers.remove(worker)
            worker.bury()
            if envs := worker.unclosed:
                named = f"env {envs[0]}" if len(envs) == 1 else f"envs {envs[0]} to {envs[-1]}"
                logger.warning(f"{worker.job.name} ended before it had closed {named}.")
        if workers:
            self._tell_the_janitor()

    def _tell_the_janitor(self) -> None:
        self._janitor.tell(" ".join(str(worker.pid) for worker in self._workers))
