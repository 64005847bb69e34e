"""Cores: the layers between the encoder and the heads, which may carry recurrent state.

A core maps features [T, B, N], `first` [T, B] and state [B, S] to outputs [T, B, size] and the final state.
The state is reset before a `first` timestep. Only the matmuls may run in bf16; gates and state stay fp32.
"""

import torch
from torch import Tensor, nn

from asyncrl.models.kernels.fixed_point import PANEL
from asyncrl.models.kernels.recurrent import GruFunction, Int16RecurrentWeights, LstmFunction, RecurrentWeights
from asyncrl.models.layers import dense


class Core(nn.Module):
    """The base class, which is stateless and passes features through."""

    def __init__(self, size: int, state_size: int = 0) -> None:
        super().__init__()
        self.size, self.state_size = size, state_size

    def use_fixed_point(self, frozen: bool) -> None:
        pass

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return features.float(), state


class _Recurrent(Core):
    def __init__(
        self, inputs: int, size: int, gates: int, state_size: int, recurrence: type[GruFunction | LstmFunction]
    ) -> None:
        super().__init__(size, state_size)
        self.from_input = dense(inputs, gates * size, 1.0)
        self.from_state = dense(size, gates * size, 1.0)
        self._recurrence = recurrence

    def use_fixed_point(self, frozen: bool) -> None:
        self.from_input.use_fixed_point(frozen)
        if self.size % PANEL == 0:
            self.from_state.use_fixed_point(frozen)

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        projected = self.from_input(features)  # one large matmul for the whole sequence
        weight, bias = self.from_state.weight.to(projected.dtype), self.from_state.bias.to(projected.dtype)
        matmul = self.from_state.fixed_point(first.numel())
        weights = Int16RecurrentWeights(weight, bias, matmul) if matmul else RecurrentWeights(weight, bias)
        return self._recurrence.run(projected.float(), state, (~first).unsqueeze(-1).float(), weights)


class GRU(_Recurrent):
    """The same function as `torch.nn.GRU`, with gates in the same order."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, gates=3, state_size=size, recurrence=GruFunction)


class LSTM(_Recurrent):
    """The same function as `torch.nn.LSTM`, with gates in the same order. The state is [h, c]."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, gates=4, state_size=2 * size, recurrence=LstmFunction)


class StackedCores(Core):
    """Each core reads the outputs of the one before. The state is all of theirs, side by side."""

    def __init__(self, layers: list[Core]) -> None:
        self._state_sizes = [layer.state_size for layer in layers]
        super().__init__(layers[-1].size, sum(self._state_sizes))
        self.layers = nn.ModuleList(layers)

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        states = []
        for layer, start in zip(self.layers, state.split(self._state_sizes, -1), strict=True):
            features, end = layer(features, first, start)
            states.append(end)
        return features, torch.cat(states, -1)
