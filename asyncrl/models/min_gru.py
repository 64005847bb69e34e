"""minGRU (Feng et al. 2024): a GRU whose gates do not read the state, so that a timestep needs no matmul."""

from typing import Any

import torch
from torch import Tensor

from asyncrl.models.cores import Core
from asyncrl.models.layers import dense

_SLOWEST_GATE_BIAS = -3.0


class MinGRU(Core):
    """h = (1 - z) h + z c, where the gate z and the candidate c depend on the input alone.

    Nothing in that mixes the state with the input, and heads are linear, so the output is a dense layer on both.
    """

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(size, state_size=size)
        self.from_input = dense(inputs, 2 * size, 1.0)
        # With no bias, every unit would forget half of its state at each timestep.
        self.from_input.bias.data[:size] = torch.linspace(0, _SLOWEST_GATE_BIAS, size)
        self.output = dense(size + inputs, size, 1.0)

    def use_fixed_point(self, frozen: bool) -> None:
        self.from_input.use_fixed_point(frozen)
        self.output.use_fixed_point(frozen)

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        gate, candidate = self.from_input(features).float().chunk(2, -1)
        gate = gate.sigmoid()
        states = _LinearScan.apply((1 - gate) * ~first.unsqueeze(-1), gate * candidate, state)
        return self.output(torch.cat((states, features.float()), -1)).float().tanh(), states[-1]


class _LinearScan(torch.autograd.Function):
    """h[t] = decay[t] h[t - 1] + update[t], with one operation for each timestep in both passes."""

    @staticmethod
    def forward(ctx: Any, decay: Tensor, update: Tensor, start: Tensor) -> Tensor:
        states = [start]
        for t in range(len(decay)):
            states.append(torch.addcmul(update[t], decay[t], states[-1]))
        stacked = torch.stack(states)
        ctx.save_for_backward(decay, stacked)
        return stacked[1:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        decay, states = ctx.saved_tensors
        totals = [grad[-1]]
        for t in reversed(range(len(decay) - 1)):
            totals.append(torch.addcmul(grad[t], decay[t + 1], totals[-1]))
        total = torch.stack(totals[::-1])
        return total * states[:-1], total, total[0] * decay[0]
