"""Serial placement: the components take turns in this process, in a fixed order, so a seed repeats exactly."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from asyncrl import machine
from asyncrl.runner.crew import Failed, OnEvent, Ready, describe_failure
from asyncrl.runner.jobs import Job
from asyncrl.runner.signals import StopRequest
from asyncrl.threads import torch_threads
from asyncrl.workers.component import Component

_SLICE_SEC = 0.1


class SerialCrew:
    def __init__(self, jobs: list[Job], on_event: OnEvent, stop: StopRequest) -> None:
        self._unbuilt, self._on_event, self._stop = deque(jobs), on_event, stop
        self._threads = ExitStack()
        self._threads.enter_context(torch_threads(jobs[0].threads))
        self._components: dict[str, Component] = {}
        self._failed: set[str] = set()
        self._started = False

    async def work(self) -> None:
        with self._stop.interrupting(only_if_forced=self._started):
            if self._unbuilt:
                self._build(self._unbuilt.popleft())
            else:
                self._take_turns(until=time.monotonic() + _SLICE_SEC)
        await asyncio.sleep(0)

    async def stop(self, forced: Callable[[], bool]) -> None:
        for name, component in self._components.items():
            if self._started and not (component.finished or name in self._failed or forced()):
                with self._watched(name):
                    component.finish()
            component.close()
        self._threads.close()

    def _build(self, job: Job) -> None:
        machine.keep_freed_memory()
        with self._watched(job.name):
            self._components[job.name] = job.build(emit=partial(self._on_event, job.name), **job.handles)
            if not self._unbuilt:
                self._started = True
                self._on_event("", Ready())

    def _take_turns(self, until: float) -> None:
        while time.monotonic() < until:
            for name, component in self._components.items():
                with self._watched(name):
                    component.step(0)
                    if component.finished:
                        component.finish()
                if component.finished or self._failed:
                    return

    @contextmanager
    def _watched(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed.add(name)
            self._on_event(name, Failed(describe_failure(error), error))
