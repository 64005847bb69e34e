"""A tape as a program: runs of instructions, each made in one C call, and torch's own operations between them."""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.graphs.cpu import passes
from asyncrl.graphs.cpu.instructions import Instruction, library
from asyncrl.graphs.cpu.lowering import lower
from asyncrl.graphs.tape import Call, Operation, Tape, Tensors, is_random
from asyncrl.graphs.views import Buffer, View, leaves, replaced

Calls = list[Callable[[], object]]


class CpuBackend:
    """Builds the programs of one step. They share their memory, since only one of them runs at a time.

    Without `fuse`, or without a compiler, a program only calls torch, and gives exactly the eager results.
    """

    def __init__(self, fuse: bool = True) -> None:
        self._fuse, self._pool = fuse, passes.Pool()

    def recording(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def build(self, step: Callable[[], Tensors], tape: Tape, version: Callable[[], Hashable] | None) -> "Program":
        items: list[passes.Item] = []
        for entry in tape.entries:
            if isinstance(entry, Call):
                items.append(entry)
            else:
                lowered = lower(entry) if self._fuse else None
                items += [_torch_call(entry)] if lowered is None else lowered
        return Program(items, tape, self._pool, version)


class Program:
    def __init__(
        self, items: Sequence[passes.Item], tape: Tape, pool: passes.Pool, version: Callable[[], Hashable] | None
    ) -> None:
        outputs = {view.buffer for view in tape.outputs.values()}
        items = passes.without_dead_code(items, outputs)
        state = {buffer for buffer in tape.buffers() if buffer.storage is not None}
        invariant, varying = passes.split_invariant(items, tape.inputs if version else state)
        self._buffers = passes.touched(items) | outputs  # the instructions hold only addresses
        for buffer in passes.touched(invariant) | (outputs - passes.touched(varying)):  # these outlive a replay
            buffer.storage = passes.allocate(buffer) if buffer.storage is None else buffer.storage
        self._placed = passes.place(varying, outputs, pool)
        self._invariant = self._bind(invariant)
        self._varying = self._bind(passes.with_fused_activations(varying, self._placed))
        self._version, self._prepared = version or (lambda: None), object()
        self.outputs = {name: self._tensor(view) for name, view in tape.outputs.items()}

    def replay(self) -> None:
        if (version := self._version()) != self._prepared:
            self._prepared = version
            for call in self._invariant:
                call()
        for call in self._varying:
            call()

    def _bind(self, items: Sequence[passes.Item]) -> Calls:
        calls: Calls = []
        for native, group in itertools.groupby(items, lambda item: isinstance(item, Instruction)):
            run: list[Any] = list(group)
            if native:
                words = [x.encode(lambda buffer: self._storage(buffer).data_ptr()) for x in run]
                calls.append(_native_call(np.array(words, np.int64)))
            else:
                calls += [x.bind(*replaced([*x.written, *x.read], View, self._tensor)) for x in run]
        return calls

    def _storage(self, buffer: Buffer) -> torch.UntypedStorage:
        return self._placed[buffer] if buffer.storage is None else buffer.storage

    def _tensor(self, view: View) -> Tensor:
        return view.tensor(self._storage(view.buffer))


def _native_call(words: np.ndarray) -> Callable[[], None]:
    kernels, first, count = library(), words.ctypes.data_as(ctypes.c_void_p), ctypes.c_int64(len(words))
    assert not isinstance(kernels, str)
    run = kernels.run

    def call() -> None:
        if run(first, count, torch.get_num_threads()):
            raise IndexError("an index is out of range in a captured step")

    return call


def _torch_call(operation: Operation) -> Call:
    function, read = operation.function, list(leaves(list(operation.arguments.values()), View))

    def bind(*tensors: Tensor) -> Callable[[], object]:
        tensor_of = dict(zip([*operation.written, *read], tensors, strict=True))
        values = [replaced(value, View, tensor_of.__getitem__) for value in operation.arguments.values()]
        schema = list(zip(function._schema.arguments, values, strict=True))
        positional = [value for argument, value in schema if not argument.kwarg_only]
        call = functools.partial(function, *positional, **{x.name: value for x, value in schema if x.kwarg_only})
        new = [(i, tensor_of[x]) for i, x in enumerate(operation.results) if x and x not in read]

        def call_and_store() -> None:
            result = call()
            for i, buffer in new:
                buffer.copy_(result if isinstance(result, Tensor) else result[i])

        return call_and_store if new else call

    return Call(bind, operation.written, read, pure=not is_random(function))
