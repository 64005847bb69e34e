"""One forward pass for the rows of several groups: arrays in, arrays out."""

import logging
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.trajectory import STATE
from asyncrl.system.transfers import CudaEvent, copy, host_tensor

logger = logging.getLogger(__name__)

Parts = Mapping[str, list[np.ndarray]]
"""For each input column and for `STATE`, every group's [B, ...]."""
Act = Callable[[dict[str, Tensor]], dict[str, Tensor]]
"""From those, joined, to the recorded columns and the next state."""

_WARM_UP_PASSES = 3


class EagerForward:
    """On the CPU, where the network reads one group straight from its slot."""

    def __init__(self, act: Act) -> None:
        self._act = act

    def __call__(self, parts: Parts) -> dict[str, np.ndarray]:
        joined = {name: torch.from_numpy(x[0] if len(x) == 1 else np.concatenate(x)) for name, x in parts.items()}
        return {name: x.numpy() for name, x in self._act(joined).items()}


class GraphedForward:
    """Through pinned buffers, with one wait for the device. On CUDA the pass is one launch of a recorded graph.

    A graph has fixed shapes, so a batch is padded to a power of two. The results last until the next call.
    """

    def __init__(
        self,
        act: Act,
        device: torch.device,
        generator: torch.Generator,
        records: bool = True,
    ) -> None:
        self._act, self._device, self._generator = act, device, generator
        self._records = records and device.type == "cuda"
        self._by_size: dict[int, _Stage] = {}

    def __call__(self, parts: Parts) -> dict[str, np.ndarray]:
        count = sum(map(len, parts[STATE]))
        size = 1 << (count - 1).bit_length()
        if size not in self._by_size:
            self._by_size[size] = stage = _Stage(self._act, parts, size, self._device)
            if self._records:
                self._record(stage)
        return self._by_size[size].run(parts, count)

    def _record(self, stage: "_Stage") -> None:
        random_state = self._generator.get_state()
        try:
            stage.record(self._generator)
        except RuntimeError as error:
            self._records, self._by_size = False, {len(stage): stage}
            self._generator.graphsafe_set_state(torch.Generator(self._device))  # it may think that it is still captured
            logger.warning(f"Inference runs without CUDA graphs, which is slower: {str(error).splitlines()[0]}")
        self._generator.set_state(random_state)


class _Stage:
    def __init__(self, act: Act, parts: Parts, size: int, device: torch.device) -> None:
        self._act, self._device = act, device
        # Padding is a real row, since zeros may lie outside a discrete space.
        rows = {name: torch.from_numpy(x[0][:1].repeat(size, 0)) for name, x in parts.items()}
        self._host = {name: host_tensor(x.shape, x.dtype, device).copy_(x) for name, x in rows.items()}
        self._inputs = {name: x.to(device) for name, x in rows.items()}
        self._results: dict[str, Tensor] = {}
        self._recorded: tuple[torch.cuda.CUDAGraph, dict[str, Tensor]] | None = None

    def __len__(self) -> int:
        return len(self._host[STATE])

    def record(self, generator: torch.Generator) -> None:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(stream):  # a failed capture would not restore these
            for _ in range(_WARM_UP_PASSES):  # the libraries choose their kernels and take their workspaces
                self._act(self._inputs)
            graph.register_generator_state(generator)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = self._act(self._inputs)
        self._recorded = graph, outputs

    def run(self, parts: Parts, count: int) -> dict[str, np.ndarray]:
        for name, host in self._host.items():
            np.concatenate(parts[name], out=host.numpy()[:count])
            copy(self._inputs[name][:count], host[:count])
        if self._recorded:
            graph, outputs = self._recorded
            graph.replay()
        else:
            outputs = self._act(self._inputs)
        self._results = self._results or {k: host_tensor(x.shape, x.dtype, self._device) for k, x in outputs.items()}
        for name, x in outputs.items():
            copy(self._results[name], x)
        CudaEvent(self._device).wait()
        return {name: x.numpy()[:count] for name, x in self._results.items()}
