"""Cores: what carries state from step to step.

Each maps features [T, B, N], `first` [T, B] and state [B, S] to outputs [T, B, size] and the state after them.
State clears on entering a `first` row. Only the matrix products may run in bf16; gates and state stay fp32.
"""

from torch import Tensor, nn

from asyncrl.config.settings import ModelSettings
from asyncrl.models.kernels.fixed_point import PANEL
from asyncrl.models.kernels.recurrent import FixedMatrix, Gru, Lstm, Matrix
from asyncrl.models.layers import dense, mlp


class Core(nn.Module):
    """No state: features pass through."""

    def __init__(self, size: int, state_size: int = 0) -> None:
        super().__init__()
        self.size, self.state_size = size, state_size

    def use_fixed_point(self, frozen: bool) -> None:
        pass

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return features.float(), state


class _Recurrent(Core):
    def __init__(self, inputs: int, size: int, gates: int, state_size: int, recurrence: type[Gru | Lstm]) -> None:
        super().__init__(size, state_size)
        self.from_input = dense(inputs, gates * size, 1.0)
        self.from_state = dense(size, gates * size, 1.0)
        self._recurrence = recurrence

    def use_fixed_point(self, frozen: bool) -> None:
        self.from_input.use_fixed_point(frozen)
        if self.size % PANEL == 0:
            self.from_state.use_fixed_point(frozen)

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        projected = self.from_input(features)  # one large product for the whole sequence
        weight, bias = self.from_state.weight.to(projected.dtype), self.from_state.bias.to(projected.dtype)
        product = self.from_state.fixed_point(first.numel())
        matrix = FixedMatrix(weight, bias, product) if product else Matrix(weight, bias)
        return self._recurrence.run(projected.float(), state, (~first).unsqueeze(-1).float(), matrix)


class GRU(_Recurrent):
    """The same function as `torch.nn.GRU`, with gates in the same order."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, gates=3, state_size=size, recurrence=Gru)


class LSTM(_Recurrent):
    """The same function as `torch.nn.LSTM`, with gates in the same order. The state is [h, c]."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, gates=4, state_size=2 * size, recurrence=Lstm)


class StandIn(Core):
    """Two dense layers with no state, and as near as can be the parameters of the recurrent core."""

    def __init__(self, inputs: int, settings: ModelSettings) -> None:
        super().__init__(size := settings.rnn_size)
        wanted = (3 if settings.rnn_type == "gru" else 4) * size * (inputs + size + 2)
        per_unit = 3 if settings.layer_norm else 1
        hidden = max(round((wanted - per_unit * size) / (inputs + per_unit + size)), 1)
        self.layers = mlp(inputs, (hidden, size), settings)

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.layers(features).float(), state


def make_core(inputs: int, settings: ModelSettings) -> Core:
    if not settings.use_rnn:
        return StandIn(inputs, settings) if settings.match_rnn_parameters else Core(inputs)
    return GRU(inputs, settings.rnn_size) if settings.rnn_type == "gru" else LSTM(inputs, settings.rnn_size)
