"""The serial executor: the components take turns in this process, in a fixed order, so a seed reproduces a run."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from asyncrl.core.errors import Stopped
from asyncrl.core.seeds import PrivateGlobals
from asyncrl.core.user_threads import in_background
from asyncrl.runner.executors.base import Event, Failed, OnEvent, Ready, describe_failure
from asyncrl.runner.executors.stalls import Abandoned, Watchdog
from asyncrl.runner.jobs import Job
from asyncrl.system import heartbeat, machine
from asyncrl.system.signals import StopRequest
from asyncrl.system.threads import torch_threads
from asyncrl.workers.component import Component, Fault

logger = logging.getLogger(__name__)

_SLICE_SEC = 0.1
_ABANDON_AFTER_SEC = 2.0


class SerialExecutor:
    """Steps every component in one loop. `aborted` returns whether the run has had a stop signal or has failed."""

    def __init__(
        self, jobs: list[Job], on_event: OnEvent, stop: StopRequest, aborted: Callable[[], bool], stall_timeout: float
    ) -> None:
        self._unbuilt, self._on_event, self._stop, self._aborted = deque(jobs), on_event, stop, aborted
        self._saving_jobs = {job.name for job in jobs if job.process.saves}
        self._slice_began: float | None = None
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(torch_threads(max(job.process.threads for job in jobs)))
        self._watchdog = Watchdog(stall_timeout, self._may_abandon)
        self._exit_stack.enter_context(closing(self._watchdog))
        self._components: dict[str, Component] = {}
        self._failed: set[str] = set()
        self._started = False
        self._globals = PrivateGlobals()

    async def work(self) -> None:
        started = self._started
        with (
            self._globals.in_use(),
            in_background(),
            suppress(Abandoned),
            self._stop.interrupting(only_if_forced=started),
            self._watchdog.watching(not started),
        ):
            if self._unbuilt:
                self._build(self._unbuilt.popleft())
            else:
                self._slice_began = heartbeat.clock.read()
                self._take_turns(until=time.monotonic() + _SLICE_SEC)
        await asyncio.sleep(0)

    def save(self) -> None:
        for name in self._saving_jobs:
            with self._turn(name):
                self._components[name].save()

    async def stop(self, forced: Callable[[], bool]) -> None:
        self._slice_began = None
        with self._exit_stack, self._globals.in_use(), self._watchdog.watching(starting=False):
            for name, component in self._components.items():
                with (
                    self._turn(name),
                    suppress(KeyboardInterrupt, Stopped),
                    self._stop.interrupting(only_if_forced=True),
                ):
                    if self._started and not (component.finished or name in self._failed or forced()):
                        component.finish()
                while not _try_close(component):  # each try gives up on one env that hangs
                    logger.warning(f"An env of {name} did not close in time.")

    def _build(self, job: Job) -> None:
        machine.keep_freed_memory()
        with self._turn(job.name):
            self._components[job.name] = job.build(partial(self._on_component_event, job.name))
            if not self._unbuilt:
                self._started = True
                self._on_event("", Ready())

    def _take_turns(self, until: float) -> None:
        while time.monotonic() < until:
            for name, component in self._components.items():
                with self._turn(name):
                    component.step(0)
                    if component.finished:
                        component.finish()
                if component.finished or self._failed:
                    return

    def _on_component_event(self, name: str, event: Event) -> None:
        self._on_event(name, event)
        if isinstance(event, Fault) and self._aborted():  # or the worker would keep rebuilding the env
            raise Abandoned

    def _may_abandon(self) -> bool:
        """Whether a stop may interrupt a long turn, even one making progress, or a long env build or close."""
        detector = self._watchdog.detector
        waited = heartbeat.clock.read() - (detector.since if self._slice_began is None else self._slice_began)
        return self._aborted() and detector.name not in self._saving_jobs and waited >= _ABANDON_AFTER_SEC

    @contextmanager
    def _turn(self, name: str) -> Iterator[None]:
        self._watchdog.detector.name = name
        heartbeat.beat()
        try:
            yield
        except Abandoned:
            self._failed.add(name)
        except Exception as error:
            self._failed.add(name)
            self._on_event(name, Failed(describe_failure(error), error))


def _try_close(component: Component) -> bool:
    try:
        component.close()
    except Abandoned:
        return False
    return True
