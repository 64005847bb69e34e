"""One forward pass for one timestep of several groups: arrays in, arrays out."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.trajectory import STATE
from asyncrl.graphs.step import Capture, StaticStep
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.models.model import Model
from asyncrl.system.torch_defaults import float32_default
from asyncrl.system.transfers import CudaEvent, copy, host_tensor

Arrays = dict[str, np.ndarray]
GroupInputs = Mapping[str, list[np.ndarray]]
"""For each input field and for `STATE`, every group's [B, ...]."""
Act = Callable[[dict[str, Tensor]], dict[str, Tensor]]
"""Maps the concatenated inputs to the policy's output fields and the next state."""


def acting(algorithm: AlgorithmImplementation[Any], model: Model, generator: torch.Generator | None) -> Act:
    def act(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        timesteps = {name: x.unsqueeze(0) for name, x in inputs.items() if name != STATE}
        outputs, state = algorithm.act(model, timesteps, inputs[STATE], generator)
        return {name: x.squeeze(0) for name, x in outputs.items()} | {STATE: state}

    return act


def static_act(
    act: Act, device: torch.device, capture: Capture, version: Callable[[], Hashable] | None = None
) -> StaticStep:
    def step(_: None, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        with torch.no_grad(), float32_default():  # in inference mode, a recording would get composite operations whole
            return act(inputs)

    return StaticStep(step, device, capture, version)


class CpuForward:
    """A forward pass on the CPU. The results are valid until the next call."""

    def __init__(self, step: StaticStep) -> None:
        self._step = step
        self._programs: dict[int, tuple[Arrays, Callable[[], None], Arrays]] = {}
        """By batch size. With its buffers as arrays, a captured pass needs no call to torch."""

    def __call__(self, inputs: GroupInputs) -> Arrays:
        if program := self._programs.get(count := sum(map(len, inputs[STATE]))):
            buffers, replay, outputs = program
            for name, buffer in buffers.items():
                np.concatenate(inputs[name], out=buffer)
            replay()
            return outputs
        batch = {name: torch.from_numpy(x[0] if len(x) == 1 else np.concatenate(x)) for name, x in inputs.items()}
        outputs = _as_arrays(self._step(None, batch))
        if captured := self._step.captured(None, batch):
            self._programs[count] = (
                _as_arrays(captured.inputs),
                captured.graph.replay,
                _as_arrays(captured.graph.outputs),
            )
        return outputs


class DeviceForward:
    """A forward pass through pinned buffers, with one device sync. The results are valid until the next call.

    A graph has fixed shapes, so a batch is padded to a power of two.
    """

    def __init__(self, step: StaticStep, device: torch.device) -> None:
        self._step, self._device = step, device
        self._by_size: dict[int, tuple[dict[str, Tensor], dict[str, Tensor]]] = {}
        """The inputs and the results, on the host."""

    def __call__(self, inputs: GroupInputs) -> Arrays:
        count = sum(map(len, inputs[STATE]))
        size = 1 << (count - 1).bit_length()
        if size not in self._by_size:
            # Padding repeats a real input, since zeros may lie outside a discrete space.
            padded = {name: torch.from_numpy(x[0][:1].repeat(size, 0)) for name, x in inputs.items()}
            self._by_size[size] = {name: self._pinned(x).copy_(x) for name, x in padded.items()}, {}
        host, results = self._by_size[size]
        for name, x in host.items():
            np.concatenate(inputs[name], out=x.numpy()[:count])
        for name, x in self._run(host).items():
            if name not in results:
                results[name] = self._pinned(x)
            copy(results[name], x)
        CudaEvent(self._device).wait()
        return {name: x.numpy()[:count] for name, x in results.items()}

    def _run(self, host: dict[str, Tensor]) -> dict[str, Tensor]:
        if not (captured := self._step.captured(None, host)):
            return self._step(None, {name: x.to(self._device) for name, x in host.items()})
        for name, buffer in captured.inputs.items():
            copy(buffer, host[name])
        captured.graph.replay()
        return captured.graph.outputs

    def _pinned(self, x: Tensor) -> Tensor:
        return host_tensor(x.shape, x.dtype, self._device)


def _as_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: x.detach().numpy() for name, x in tensors.items()}
