"""Records the operations of one eager step, the backward pass included, and the state from before it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from asyncrl.graphs.foreign import Bind, Collective, Handler, call_collective, handled_by
from asyncrl.graphs.snapshot import Snapshot
from asyncrl.graphs.views import Buffer, View, leaves, replaced

Tensors = dict[str, Tensor]
aten = torch.ops.aten


class Operation(NamedTuple):
    """One of torch's. `arguments` has every argument by name, in the schema's order."""

    function: Any
    arguments: dict[str, Any]
    results: list[View | None]
    written: list[View]
    """The results, and the arguments that it changes."""


class Call(NamedTuple):
    """Something for Python to call. `bind` gets `written` and then `read`, as tensors."""

    bind: Bind
    written: Sequence[View | None]
    read: Sequence[View | None]
    pure: bool = True
    """If not, it runs in every replay: it draws random numbers, or other processes wait for it."""


@dataclass
class Tape:
    entries: list[Operation | Call] = field(default_factory=list)
    inputs: set[Buffer] = field(default_factory=set)
    outputs: dict[str, View] = field(default_factory=dict)
    before: Snapshot = field(default_factory=Snapshot)
    """All that the step changed, as it was before."""
    collected: list[Tensor] = field(default_factory=list)
    """The result of each collective."""
    obstacle: str | None = None
    """Why the step cannot be replayed."""

    def buffers(self) -> set[Buffer]:
        values = [list(x.arguments.values()) if isinstance(x, Operation) else [x.written, x.read] for x in self.entries]
        return {view.buffer for view in leaves([values, list(self.outputs.values())], View)}


def record(step: Callable[[], Mapping[str, Tensor]], inputs: Tensors) -> tuple[Tensors, Tape]:
    """Run the step. Returns its outputs, and the tape."""
    recorder = _Recorder()
    recorder.tape.inputs = {recorder.view(x).buffer for x in inputs.values()}
    with recorder, handled_by(recorder):
        outputs = dict(step())
    recorder.tape.outputs = {name: recorder.view(x) for name, x in outputs.items()}
    return outputs, recorder.tape


def is_random(function: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in function.tags


class _Recorder(TorchDispatchMode, Handler):
    def __init__(self) -> None:
        super().__init__()
        self.tape = Tape()
        # The weak reference keeps a freed storage's address from being reused, without keeping its memory.
        self._buffers: dict[StorageWeakRef, Buffer] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is aten.lift_fresh.default:  # a literal, which the step may go on to change
            function = aten.clone.default
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        defaults, mutated = _signature(function)
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        changed = list(leaves([arguments[name] for name in mutated], Tensor))
        self._save(changed)
        if is_random(function):
            device = next(leaves(args, Tensor)).device if "device" not in kwargs else kwargs["device"]
            self.tape.before.add_generator(arguments.get("generator"), torch.device(device))
        result = function(*args, **kwargs)
        described = {name: replaced(value, Tensor, self.view) for name, value in arguments.items()}
        returned = list(result) if isinstance(result, list | tuple) else [result] * (result is not None)
        if any(not isinstance(x, Tensor | None) for x in returned) or _has_dynamic_shape(function, arguments):
            self.tape.obstacle = self.tape.obstacle or f"it reads a tensor's value, in {function}"
            return result
        tensors = list(leaves(returned, Tensor))
        if not changed and all(StorageWeakRef(x.untyped_storage()) in self._buffers for x in tensors):
            return result  # a view that is not declared as one
        results = [None if x is None else self.view(x, new=True) for x in returned]
        written = [*map(self.view, changed), *filter(None, results)]
        self.tape.entries.append(Operation(function, described, results, written))
        return result

    def kernel(self, bind: Bind, written: Sequence[Tensor | None], read: Sequence[Tensor | None]) -> None:
        with _disable_current_modes():
            self._save(list(leaves(written, Tensor)))
            super().kernel(bind, written, read)
        self.tape.entries.append(Call(bind, replaced(written, Tensor, self.view), replaced(read, Tensor, self.view)))

    def collective(self, function: Collective, x: Tensor) -> None:
        with _disable_current_modes():
            self._save([x])
            function(x)
            self.tape.collected.append(x.clone())
        call = Call(lambda y: functools.partial(call_collective, function, y), [self.view(x)], [], pure=False)
        self.tape.entries.append(call)

    def view(self, x: Tensor, new: bool = False) -> View:
        """A tensor that no recorded operation has made is state."""
        storage = x.untyped_storage()
        if (buffer := self._buffers.get(key := StorageWeakRef(storage))) is None:
            buffer = self._buffers[key] = Buffer(0, None if new else storage)
        buffer.nbytes = max(buffer.nbytes, storage.nbytes())
        return View.of(x, buffer)

    def _save(self, changed: list[Tensor]) -> None:
        for x in changed:
            if (storage := self.view(x).buffer.storage) is not None:
                self.tape.before.add_storage(storage, x.dtype)


@functools.cache
def _signature(function: Any) -> tuple[dict[str, Any], list[str]]:
    """The default of each argument, and the names of those that it changes."""
    arguments = function._schema.arguments
    mutated = [x.name for x in arguments if x.alias_info and x.alias_info.is_write]
    if function.overloadpacket is aten.native_batch_norm:  # its schema does not declare them
        mutated += ["running_mean", "running_var"]
    return {x.name: x.default_value for x in arguments}, mutated


def _has_dynamic_shape(function: Any, arguments: Mapping[str, Any]) -> bool:
    if function is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in leaves(arguments["indices"], Tensor))
    return torch.Tag.dynamic_output_shape in function.tags
