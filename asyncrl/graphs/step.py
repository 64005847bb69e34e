"""A function of tensors that is captured once and then replayed.

A step must be static: it reads no tensor's value, and keeps no tensor for later except by writing into an existing one.
Its Python may depend only on its `variant` and the shapes of its inputs, and may run more than once for one call.
"""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from asyncrl.graphs.cpu.program import CpuBackend
from asyncrl.graphs.cuda import CudaBackend
from asyncrl.graphs.foreign import Collective, Handler, handled_by
from asyncrl.graphs.snapshot import agrees
from asyncrl.graphs.tape import Tape, Tensors, record
from asyncrl.system.machine import release_freed_memory

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
"""Rounding can flip a sampled action or a tie, so one difference proves little."""


class Graph(Protocol):
    outputs: Tensors

    def replay(self) -> None: ...


class Backend(Protocol):
    def recording(self) -> AbstractContextManager[Any]: ...

    def build(self, step: Callable[[], Tensors], tape: Tape, version: Callable[[], Hashable] | None) -> Graph: ...


class Captured(NamedTuple):
    inputs: Tensors
    """The buffers of those inputs that the graph reads."""
    graph: Graph


class Capture:
    """How the steps of one worker are captured. If one of them cannot be, all go on eagerly.

    A step runs eagerly `warm_up` times first. Without `check`, a graph is not compared with the eager step. That suits
    state that other processes change meanwhile.
    """

    def __init__(self, name: str = "", enabled: bool = False, warm_up: int = 0, check: bool = True) -> None:
        self.name, self.enabled, self.warm_up, self.check = name, enabled, warm_up, check
        self.graphs = 0

    @property
    def mode(self) -> str:
        """How the steps really run."""
        return "graph" if self.enabled and self.graphs else "eager"

    def backend(self, device: torch.device) -> Backend:
        return CudaBackend(device) if device.type == "cuda" else CpuBackend()

    def give_up(self, reason: str) -> None:
        self.enabled = False
        logger.warning(f"{self.name} runs eagerly, which is slower: {reason}.")


class StaticStep:
    """The outputs of a call are valid until the next one.

    `version`, if given, must change whenever state that the step only reads has changed. Work that depends on nothing
    else, such as quantising weights, is then repeated only at those times. `unchecked` outputs affect nothing.
    """

    def __init__(
        self,
        function: Callable[[Any, Tensors], Tensors],
        device: torch.device,
        capture: Capture,
        version: Callable[[], Hashable] | None = None,
        unchecked: Collection[str] = (),
    ) -> None:
        self._function, self._device, self._capture = function, device, capture
        self._version, self._unchecked = version, unchecked
        self.forget()

    def forget(self) -> None:
        """Drop the graphs. Call this when a Python value that they hold, such as a setting, has changed."""
        self._captured: dict[Hashable, Captured] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        self._calls = Counter[Hashable]()
        self._backend: Backend | None = None

    def captured(self, variant: Hashable, inputs: Mapping[str, Tensor]) -> Captured | None:
        return self._captured.get(_key(variant, inputs)) if self._capture.enabled else None

    def __call__(self, variant: Hashable, inputs: Tensors) -> Tensors:
        if captured := self.captured(variant, inputs):
            if captured.inputs:
                torch._foreach_copy_(list(captured.inputs.values()), [inputs[name] for name in captured.inputs])
            captured.graph.replay()
            return captured.graph.outputs
        if self._capture.enabled:
            self._calls[key := _key(variant, inputs)] += 1
            if self._calls[key] > self._capture.warm_up:
                outputs = self._run_and_capture(key, variant, inputs)
                release_freed_memory()  # the eager step's activations will not be needed again
                return outputs
        elif self._calls:
            self.forget()
        return self._function(variant, inputs)

    def _run_and_capture(self, key: Hashable, variant: Hashable, inputs: Tensors) -> Tensors:
        capture, buffers = self._capture, {name: self._buffer(name, x).copy_(x) for name, x in inputs.items()}
        step = functools.partial(self._function, variant, buffers)
        backend = self._backend = self._backend or capture.backend(self._device)
        with backend.recording():
            expected, tape = record(step, buffers)
        if tape.obstacle:
            capture.give_up(tape.obstacle)
            return expected
        after = tape.before.now() if capture.check else None
        try:
            graph = backend.build(step, tape, self._version)
            if after:
                tape.before.restore()
                with handled_by(_Collected(tape)):
                    graph.replay()
        except RuntimeError as error:
            capture.give_up(f"capturing it failed ({str(error).strip().splitlines()[0]})")
        if after and not (capture.enabled and after.matches(tape.before) and self._same(graph.outputs, expected)):
            after.restore()
            if capture.enabled and self._calls[key] >= capture.warm_up + _ATTEMPTS:
                capture.give_up("its graph gave other results than the eager step")
            return expected
        if capture.enabled:
            used = {buffer.storage._cdata for buffer in tape.buffers() if buffer.storage is not None}
            read = {name: x for name, x in buffers.items() if x.untyped_storage()._cdata in used}
            self._captured[key] = Captured(read, graph)
            capture.graphs += 1
        return graph.outputs if after else expected

    def _same(self, outputs: Tensors, expected: Tensors) -> bool:
        return all(agrees(outputs[name], x) for name, x in expected.items() if name not in self._unchecked)

    def _buffer(self, name: str, x: Tensor) -> Tensor:
        if (key := (name, x.shape)) not in self._buffers:
            self._buffers[key] = torch.empty(x.shape, dtype=x.dtype, device=self._device)
        return self._buffers[key]


class _Collected(Handler):
    """Repeats the recorded results of the collectives, so that a rank checks its graph alone."""

    def __init__(self, tape: Tape) -> None:
        self._results = iter(tape.collected)

    def collective(self, function: Collective, x: Tensor) -> None:
        x.copy_(next(self._results))


def _key(variant: Hashable, inputs: Mapping[str, Tensor]) -> Hashable:
    return variant, *inputs, *(x.shape for x in inputs.values())
