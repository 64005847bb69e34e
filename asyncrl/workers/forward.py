"""One forward pass for one timestep of several groups: arrays in, arrays out."""

import logging
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.trajectory import STATE
from asyncrl.system.transfers import CudaEvent, copy, host_tensor

logger = logging.getLogger(__name__)

GroupInputs = Mapping[str, list[np.ndarray]]
"""For each input field and for `STATE`, every group's [B, ...]."""
Act = Callable[[dict[str, Tensor]], dict[str, Tensor]]
"""Maps the concatenated inputs to the policy's output fields and the next state."""

_WARM_UP_PASSES = 3


class EagerForward:
    """A forward pass on the CPU. A single group is read from its slot without a copy."""

    def __init__(self, act: Act) -> None:
        self._act = act

    def __call__(self, inputs: GroupInputs) -> dict[str, np.ndarray]:
        batch = {name: torch.from_numpy(x[0] if len(x) == 1 else np.concatenate(x)) for name, x in inputs.items()}
        return {name: x.numpy() for name, x in self._act(batch).items()}


class GraphedForward:
    """A forward pass through pinned buffers, with one device sync. On CUDA it replays a captured graph.

    A graph has fixed shapes, so a batch is padded to a power of two. The results are valid until the next call.
    """

    def __init__(
        self,
        act: Act,
        device: torch.device,
        generator: torch.Generator,
        use_graphs: bool = True,
    ) -> None:
        self._act, self._device, self._generator = act, device, generator
        self._use_graphs = use_graphs and device.type == "cuda"
        self._by_size: dict[int, _PaddedPass] = {}

    def __call__(self, inputs: GroupInputs) -> dict[str, np.ndarray]:
        count = sum(map(len, inputs[STATE]))
        size = 1 << (count - 1).bit_length()
        if size not in self._by_size:
            self._by_size[size] = padded_pass = _PaddedPass(self._act, inputs, size, self._device)
            if self._use_graphs:
                self._capture(padded_pass)
        return self._by_size[size].run(inputs, count)

    def _capture(self, padded_pass: "_PaddedPass") -> None:
        random_state = self._generator.get_state()
        try:
            padded_pass.capture(self._generator)
        except RuntimeError as error:
            self._use_graphs, self._by_size = False, {len(padded_pass): padded_pass}
            # A failed capture may leave the generator in its capturing state.
            self._generator.graphsafe_set_state(torch.Generator(self._device))
            logger.warning(f"Inference runs without CUDA graphs, which is slower: {str(error).splitlines()[0]}")
        self._generator.set_state(random_state)


class _PaddedPass:
    """The buffers, and any CUDA graph, for one batch size."""

    def __init__(self, act: Act, inputs: GroupInputs, size: int, device: torch.device) -> None:
        self._act, self._device = act, device
        # Padding repeats a real input, since zeros may lie outside a discrete space.
        padded = {name: torch.from_numpy(x[0][:1].repeat(size, 0)) for name, x in inputs.items()}
        self._host = {name: host_tensor(x.shape, x.dtype, device).copy_(x) for name, x in padded.items()}
        self._inputs = {name: x.to(device) for name, x in padded.items()}
        self._results: dict[str, Tensor] = {}
        self._captured: tuple[torch.cuda.CUDAGraph, dict[str, Tensor]] | None = None

    def __len__(self) -> int:
        return len(self._host[STATE])

    def capture(self, generator: torch.Generator) -> None:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(stream):  # a failed capture would not restore these
            for _ in range(_WARM_UP_PASSES):  # the libraries choose their kernels and take their workspaces
                self._act(self._inputs)
            graph.register_generator_state(generator)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = self._act(self._inputs)
        self._captured = graph, outputs

    def run(self, inputs: GroupInputs, count: int) -> dict[str, np.ndarray]:
        for name, host in self._host.items():
            np.concatenate(inputs[name], out=host.numpy()[:count])
            copy(self._inputs[name][:count], host[:count])
        if self._captured:
            graph, outputs = self._captured
            graph.replay()
        else:
            outputs = self._act(self._inputs)
        self._results = self._results or {k: host_tensor(x.shape, x.dtype, self._device) for k, x in outputs.items()}
        for name, x in outputs.items():
            copy(self._results[name], x)
        CudaEvent(self._device).wait()
        return {name: x.numpy()[:count] for name, x in self._results.items()}
