"""The main loop: starts the workers, handles their messages, and stops them on a limit, a failure or a signal."""

import logging
import math
import signal
from contextlib import closing
from functools import partial

from asyncrl.core.errors import RunError
from asyncrl.runner.executors.base import Event, Executor, Failed, Ready, Started
from asyncrl.runner.executors.fork_server import take_server
from asyncrl.runner.executors.forking import may_fork
from asyncrl.runner.executors.processes import ProcessExecutor
from asyncrl.runner.executors.serial import SerialExecutor
from asyncrl.runner.fault_limits import FaultTracker
from asyncrl.runner.jobs import Job
from asyncrl.runner.monitoring.reporter import Reporter
from asyncrl.runner.plan import Plan
from asyncrl.runs.progress import run_limit_reached
from asyncrl.system.heartbeat import clock
from asyncrl.system.signals import StopRequest
from asyncrl.workers.component import Busy, Evaluated, Fault, Games, Healthy, LogMessage, Report

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, plan: Plan, jobs: list[Job], reporter: Reporter, stop: StopRequest) -> None:
        c, self._reporter, self._stop = plan.config, reporter, stop
        self._faults = FaultTracker(c.max_restarts_per_hour)
        self._failure: RunError | None = None
        self._reached_by: list[str | None] = [None] * c.num_policies
        self._unsaved = set(range(c.num_policies))
        self._training = False
        self._executor: Executor
        self._fork_server = take_server()
        if c.serial_mode:
            self._fork_server.close()
            self._executor = SerialExecutor(jobs, self._on_event, stop, self._aborted, c.stall_timeout_sec)
        else:
            hosts_store = plan.rank and plan.rank.hosts_store  # the store's server is a thread
            built_in = plan.env_spec.source in ("doom", "atari", "toy") and not (c.plugin or c.env_wrappers)
            fork = partial(may_fork, built_in and not hosts_store)
            if fork():
                self._fork_server.close()
            self._executor = ProcessExecutor(jobs, self._on_event, fork, self._fork_server, c.stall_timeout_sec)

    async def run(self) -> None:
        """Run to the end, then save and clean up, even if cancelled. Raises RunError if the run failed."""
        try:
            while not self._ending():
                self._report_faults(clock.read())
                if self._stop.save and self._training:
                    self._stop.save = False
                    self._executor.save()
                await self._executor.work()
                self._reporter.tick()
            if self._stop.signal:
                logger.info(f"{signal.Signals(self._stop.signal).name}: saving and stopping. Ctrl-C forces it.")
        finally:
            with closing(self._fork_server):
                await self._executor.stop(lambda: self._stop.forced)
            # A signal that is sent to every process may be noticed in a worker first.
            signalled = self._stop.signal is not None
            if not signalled:
                self._report_faults(math.inf)
            failure = None if signalled and not (self._unsaved and self._training) else self._failure
            failure = failure or self._reporter.callbacks.failure
            outcome = self._reached() or ("failed" if failure else "stopped")
            self._reporter.finish(outcome, saved=not self._unsaved, failure=failure)
        if failure:
            raise failure

    def _ending(self) -> bool:
        return bool(self._reached() or self._stop.finished or self._aborted())

    def _aborted(self) -> bool:
        return bool(self._failure or self._stop.signal)

    def _reached(self) -> str | None:
        return run_limit_reached(self._reached_by)

    def _on_event(self, name: str, event: Event) -> None:
        match event:
            case Started():
                logger.debug(f"{name} is process {event.pid}.")
            case Ready():
                self._training = True
                self._reporter.begin()
            case Report():
                self._reporter.report(event)
                policy = event.values["policy"]
                self._reached_by[policy] = event.reached or self._reached_by[policy]
                if event.final:
                    self._unsaved.discard(policy)
            case Games():
                self._reporter.games(event)
            case Busy():
                self._reporter.busy(name, event)
            case LogMessage():
                logger.log(event.level, event.text)
            case Evaluated():
                self._reporter.evaluated(event)
            case Fault() if not self._failure:
                if message := self._faults.add(name, event, clock.read()):
                    self._fail(message)
            case Healthy():
                self._faults.recover(name, clock.read())
            case Failed():
                self._fail(f"{name} failed. {event.cause}", event.error)

    def _report_faults(self, now: float) -> None:
        for name, event in self._faults.take_confirmed(now):
            if isinstance(event, Fault):
                self._reporter.restart(name, event)
            else:
                logger.debug(f"{name} has recovered, {event:.1f} s after its fault.")

    def _fail(self, message: str, cause: BaseException | None = None) -> None:
        if self._failure is None:
            self._failure = RunError(message)
            self._failure.__cause__ = cause
