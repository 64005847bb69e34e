"""CUDA graphs of a step."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from asyncrl.graphs.foreign import Collective, Handler, call_collective, handled_by
from asyncrl.graphs.snapshot import default_generator
from asyncrl.graphs.tape import Tape, Tensors


class CudaBackend:
    """Captures the graphs of one step. They share their memory, since only one of them runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._built: list[CudaGraph] = []
        """Also those that were rejected. Destroying a graph frees workspaces that the others use."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Run on the stream that captures, so that the libraries take their workspaces for it beforehand."""
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                yield
        finally:
            main.wait_stream(self.stream)

    def build(self, step: Callable[[], Tensors], tape: Tape, version: Callable[[], Hashable] | None) -> "CudaGraph":
        generators = [generator for generator, _ in tape.before.generators.values()]
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # the eager step's activations, and those of dropped graphs
        try:
            with self.recording():
                self._built.append(CudaGraph(step, self, generators))
        except RuntimeError:
            with suppress(AttributeError, RuntimeError):  # or the allocator would free nothing until the capture ends
                torch._C._cuda_endAllocateToPool(self.stream.device.index, self.pool)
            for generator in (*generators, default_generator(self.device)):  # a failure leaves them capturing
                fresh = torch.Generator(self.device).manual_seed(generator.initial_seed())
                generator.graphsafe_set_state(fresh)
            raise
        return self._built[-1]


class CudaGraph(Handler):
    """One graph for each stretch between collectives, which run eagerly."""

    def __init__(self, step: Callable[[], Tensors], backend: CudaBackend, generators: list[torch.Generator]) -> None:
        self._pool, self._generators = backend.pool, generators
        self._calls: list[Callable[[], object]] = []
        self._begin()
        try:
            with handled_by(self):
                self.outputs = step()
        except BaseException:
            with suppress(RuntimeError):
                self._graph.capture_end()
            raise
        self._end()

    def replay(self) -> None:
        for call in self._calls:
            call()

    def collective(self, function: Collective, x: Tensor) -> None:
        self._end()
        self._calls.append(functools.partial(call_collective, function, x))
        self._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        for generator in self._generators:
            self._graph.register_generator_state(generator)
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")  # a prefetch thread may be at work

    def _end(self) -> None:
        self._graph.capture_end()
        self._calls.append(self._graph.replay)
