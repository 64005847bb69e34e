"""The runner's loop. It starts a crew, hears its reports, and ends it on a limit, a failure or a signal."""

import signal
import time
from collections import deque

from asyncrl.errors import RunError
from asyncrl.runner.crew import Crew, Event, Failed, Ready
from asyncrl.runner.forking import may_fork
from asyncrl.runner.jobs import Job
from asyncrl.runner.plan import Plan
from asyncrl.runner.processes import ProcessCrew
from asyncrl.runner.reporter import Reporter
from asyncrl.runner.serial import SerialCrew
from asyncrl.runner.signals import StopRequest
from asyncrl.workers.component import Busy, Evaluated, Fault, Notice, Report

_HOUR = 3600.0


class Supervisor:
    def __init__(self, plan: Plan, jobs: list[Job], reporter: Reporter, stop: StopRequest) -> None:
        self._config, self._reporter, self._stop = plan.config, reporter, stop
        self._crew: Crew
        if plan.config.serial_mode:
            self._crew = SerialCrew(jobs, self._on_event, stop)
        else:
            self._crew = ProcessCrew(jobs, self._on_event, may_fork(plan.task.source in ("doom", "atari", "toy")))
        self._faults: deque[tuple[float, str]] = deque()
        self._failure: RunError | None = None
        self._final: Report | None = None

    async def run(self) -> None:
        """Raises RunError if the run failed. However it ends, even by cancellation, it saves and cleans up first."""
        try:
            while not (self._reached() or self._failure or self._stop.signal or self._stop.enough):
                await self._crew.work()
                self._reporter.tick()
            if self._stop.signal:
                self._reporter.say(f"{signal.Signals(self._stop.signal).name}: saving and stopping. Ctrl-C forces it.")
        finally:
            signalled = self._stop.signal is not None
            await self._crew.stop(lambda: self._stop.forced)
            # A signal that is sent to every process may be noticed in a worker first.
            failure = None if signalled and self._final else self._failure
            outcome = self._reached() or ("failed" if failure else "stopped")
            self._reporter.finish(outcome, saved=self._final is not None, failure=failure)
        if failure and not signalled:
            raise failure

    def _reached(self) -> str | None:
        return self._final.reached if self._final else None

    def _on_event(self, name: str, event: Event) -> None:
        match event:
            case Ready():
                self._reporter.begin()
            case Report():
                self._reporter.report(event.values)
                self._final = event if event.final else self._final
            case Busy():
                self._reporter.busy(name, event)
            case Notice():
                self._reporter.say(event.text)
            case Evaluated():
                self._reporter.evaluated(event)
            case Fault():
                self._on_fault(f"{name}: {event.text}")
            case Failed():
                self._fail(f"{name} failed. {event.cause}", event.error)

    def _on_fault(self, text: str) -> None:
        self._reporter.restart(text)
        now = time.monotonic()
        self._faults.append((now, text))
        while self._faults[0][0] < now - _HOUR:
            self._faults.popleft()
        if len(self._faults) > (most := self._config.max_restarts_per_hour):
            self._fail(f"Envs broke more often than --max_restarts_per_hour={most}. First, in {self._faults[0][1]}")

    def _fail(self, message: str, cause: BaseException | None = None) -> None:
        if self._failure is None:
            self._failure = RunError(message)
            self._failure.__cause__ = cause
