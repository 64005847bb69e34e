"""A job: one component, the handles that it shares with the others, and the options of its process."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic

from asyncrl.core import plugins
from asyncrl.workers.component import Component, ComponentSpec, Emit, Handles

ContextFactory = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class ProcessOptions:
    cores: list[int] | None = None
    threads: int = 1
    niceness: int = 0
    saves: bool = False
    """The component has work to save, so it is asked to stop and never interrupted."""


@dataclass(frozen=True)
class Job(Generic[Handles]):
    name: str
    spec: ComponentSpec[Handles]
    handles: Handles
    """Shared memory, queues and connections, which a process can get only as it starts. The rest is pickled."""
    process: ProcessOptions = ProcessOptions()
    user_factories: plugins.Factories = field(default_factory=dict)
    """The registered algorithm and encoder that the component needs."""
    contexts: Sequence[ContextFactory] = ()
    """The component is built and run inside these."""
    restart: Callable[[], list["Job[Any]"]] | None = None
    """After a fault, makes new jobs for the restart group (all jobs with this function). If None, a fault is fatal."""

    def build(self, emit: Emit) -> Component:
        plugins.register_factories(self.user_factories)
        if self.contexts:
            return _InContexts(self.contexts, lambda: self.spec.build(self.handles, emit))
        return self.spec.build(self.handles, emit)


class _InContexts(Component):
    def __init__(self, contexts: Sequence[ContextFactory], build: Callable[[], Component]) -> None:
        self._contexts = contexts
        with self._entered():
            self._component = build()

    def step(self, timeout: float) -> None:
        with self._entered():
            self._component.step(timeout)
        self.finished = self._component.finished

    def save(self) -> None:
        with self._entered():
            self._component.save()

    def finish(self) -> None:
        with self._entered():
            self._component.finish()

    def close(self) -> None:
        self._component.close()

    def _entered(self) -> ExitStack:
        with ExitStack() as stack:
            for context in self._contexts:
                stack.enter_context(context())
            return stack.pop_all()
