"""Cores: what carries state from step to step.

Each maps features [T, B, N], `first` [T, B] and state [B, S] to outputs [T, B, size] and the state after them.
State clears on entering a `first` row. Only the matrix products may run in bf16; gates and state stay fp32.
"""

import torch
from torch import Tensor, nn

from asyncrl.config.settings import ModelSettings
from asyncrl.models.layers import dense, mlp
from asyncrl.models.reused import Layer, reused


class Core(nn.Module):
    """No state: features pass through."""

    def __init__(self, size: int, state_size: int = 0) -> None:
        super().__init__()
        self.size, self.state_size = size, state_size

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return features.float(), state


class _Recurrent(Core):
    def __init__(self, inputs: int, size: int, gates: int, state_size: int) -> None:
        super().__init__(size, state_size)
        self.from_input = dense(inputs, gates * size, 1.0)
        self.from_state = dense(size, gates * size, 1.0)

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        projected = self.from_input(features).float()  # one large product for the whole sequence
        from_state = reused(self.from_state) if torch.is_grad_enabled() else self.from_state
        outputs = []
        for x, keep in zip(projected.unbind(), (~first).unsqueeze(-1).float().unbind(), strict=True):
            output, state = self._cell(x, state * keep, from_state)
            outputs.append(output)
        return torch.stack(outputs), state

    def _cell(self, x: Tensor, state: Tensor, from_state: Layer) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class GRU(_Recurrent):
    """The same function as `torch.nn.GRU`, with gates in the same order."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, gates=3, state_size=size)

    def _cell(self, x: Tensor, state: Tensor, from_state: Layer) -> tuple[Tensor, Tensor]:
        x_gates, x_new = x.split(2 * self.size, -1)
        h_gates, h_new = from_state(state).float().split(2 * self.size, -1)
        reset, update = (x_gates + h_gates).sigmoid().chunk(2, -1)
        state = torch.lerp(torch.addcmul(x_new, reset, h_new).tanh(), state, update)
        return state, state


class LSTM(_Recurrent):
    """The same function as `torch.nn.LSTM`, with gates in the same order. The state is [h, c]."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, gates=4, state_size=2 * size)

    def _cell(self, x: Tensor, state: Tensor, from_state: Layer) -> tuple[Tensor, Tensor]:
        h, c = state.chunk(2, -1)
        write, forget, new, read = (x + from_state(h).float()).chunk(4, -1)
        c = torch.addcmul(forget.sigmoid() * c, write.sigmoid(), new.tanh())
        h = read.sigmoid() * c.tanh()
        return h, torch.cat((h, c), -1)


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
