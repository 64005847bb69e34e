"""The GRU and LSTM over a whole sequence, with their gradients written out.

Autograd would record dozens of small operations for each step, and form a gradient the size of the weights at each
one. Here all that does not depend on the step after is done once for the whole sequence.

`inputs` [T, B, gates * size] are the projected features. `keep` [T, B, 1] is 0 where the state clears. Only the
products with the `Matrix` may be in lower precision.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from asyncrl.models.kernels.fixed_point import Int16Matmul

_sigmoid_slope, _tanh_slope = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward
"""The first argument times the function's slope, where its output is the second."""

_Tape = list[tuple[Tensor, ...]]


class Matrix:
    """The three products with the weights from the state to the gates. All take and give fp32."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.weight, self.bias = weight, bias

    def gates(self, states: Tensor) -> Tensor:
        return functional.linear(states, self.weight, self.bias).float()

    def of_states(self, of_gates: Tensor) -> Tensor:
        return (of_gates.flatten(1).to(self.weight.dtype) @ self._by_rows).float()

    def of_weights(self, of_gates: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        flat, dtype = of_gates.flatten(2).flatten(0, 1), self.weight.dtype
        return (states.flatten(0, 1).t().to(dtype) @ flat.to(dtype)).t(), flat.sum(0)

    @cached_property
    def _by_rows(self) -> Tensor:
        return self.weight.contiguous()  # each direction is fastest with the weights in its own layout


class FixedMatrix(Matrix):
    def __init__(self, weight: Tensor, bias: Tensor, product: Int16Matmul) -> None:
        super().__init__(weight, bias)
        self._product = product

    def gates(self, states: Tensor) -> Tensor:
        return self._product(states)

    def of_states(self, of_gates: Tensor) -> Tensor:
        return self._back(of_gates.flatten(1))

    def of_weights(self, of_gates: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        flat = of_gates.flatten(2).flatten(0, 1)
        _, of_matrix, of_bias = self._product.backward(states.flatten(0, 1), None, flat, to_x=False)
        return of_matrix.t(), of_bias

    @cached_property
    def _back(self) -> Int16Matmul:
        return Int16Matmul(self.weight, torch.zeros(self.weight.shape[1]))


class _Recurrence(torch.autograd.Function):
    @classmethod
    def run(cls, inputs: Tensor, state: Tensor, keep: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor]:
        """The outputs [T, B, size] and the last state."""
        if torch.is_grad_enabled() and matrix.weight.requires_grad:
            return cls.apply(inputs, state, keep, matrix, matrix.weight, matrix.bias)
        return cls.steps(inputs, state, keep, matrix, None)

    @staticmethod
    def steps(inputs: Tensor, state: Tensor, keep: Tensor, matrix: Matrix, tape: _Tape | None) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    @classmethod
    def forward(cls, ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        inputs, state, keep, ctx.matrix, *_ = arguments
        tape: _Tape = []
        result = cls.steps(inputs, state, keep, ctx.matrix, tape)
        ctx.save_for_backward(keep, *map(torch.stack, zip(*tape, strict=True)))
        return result


class Gru(_Recurrence):
    @staticmethod
    def steps(inputs: Tensor, state: Tensor, keep: Tensor, matrix: Matrix, tape: _Tape | None) -> tuple[Tensor, Tensor]:
        split, outputs = 2 * state.shape[-1], []
        for x_gates, x_new, kept in zip(inputs[..., :split], inputs[..., split:], keep, strict=True):
            before = state * kept
            h_gates, h_new = matrix.gates(before).split(split, -1)
            reset, update = (x_gates + h_gates).sigmoid_().chunk(2, -1)
            new = torch.addcmul(x_new, reset, h_new).tanh_()
            outputs.append(state := torch.lerp(new, before, update))
            if tape is not None:
                tape.append((before, h_new, reset, update, new))
        return torch.stack(outputs), state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_outputs: Tensor, carried: Tensor) -> tuple[Tensor | None, ...]:
        keep, before, h_new, reset, update, new = ctx.saved_tensors
        to_new = _tanh_slope(1 - update, new)
        slopes = _sigmoid_slope(to_new * h_new, reset), _sigmoid_slope(before - new, update), to_new * reset
        of_gates, totals = torch.stack(slopes, 2), of_outputs.clone()
        for total, gates, z, kept in _backwards(totals, of_gates, update, keep):
            gates.mul_(total.add_(carried).unsqueeze(1))
            carried = ctx.matrix.of_states(gates).addcmul_(total, z).mul_(kept)
        of_weights = ctx.matrix.of_weights(of_gates, before)
        torch.mul(to_new, totals, out=of_gates[:, :, 2])
        return of_gates.flatten(2), carried, None, None, *of_weights


class Lstm(_Recurrence):
    """The state is [h, c]."""

    @staticmethod
    def steps(inputs: Tensor, state: Tensor, keep: Tensor, matrix: Matrix, tape: _Tape | None) -> tuple[Tensor, Tensor]:
        (h, c), outputs = state.chunk(2, -1), []
        for x, kept in zip(inputs, keep, strict=True):
            h_before, c_before = h * kept, c * kept
            sums = x + matrix.gates(h_before)
            gates, new = sums.sigmoid(), sums.chunk(4, -1)[2].contiguous().tanh()
            write, forget, _, read = gates.chunk(4, -1)
            c = (forget * c_before).addcmul_(write, new)
            shown = c.tanh()
            outputs.append(h := read * shown)
            if tape is not None:
                tape.append((h_before, c_before, gates, new, shown))
        return torch.stack(outputs), torch.cat((h, c), -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_outputs: Tensor, of_state: Tensor) -> tuple[Tensor | None, ...]:
        keep, h_before, c_before, gates, new, shown = ctx.saved_tensors
        write, forget, _, read = gates.chunk(4, -1)
        slopes = _sigmoid_slope(new, write), _sigmoid_slope(c_before, forget), _tanh_slope(write, new)
        of_gates = torch.stack((*slopes, _sigmoid_slope(shown, read)), 2)
        of_h, of_c = of_state.chunk(2, -1)
        parts = of_gates, of_gates[:, :, :3], of_gates[:, :, 3], _tanh_slope(read, shown), forget * keep
        for output, kept, every, from_c, from_h, h_to_c, c_to_c in _backwards(of_outputs, keep, *parts):
            of_h = of_h + output
            of_c = torch.addcmul(of_c, of_h, h_to_c)
            from_c.mul_(of_c.unsqueeze(1))
            from_h.mul_(of_h)
            of_h, of_c = ctx.matrix.of_states(every).mul_(kept), of_c.mul_(c_to_c)
        return of_gates.flatten(2), torch.cat((of_h, of_c), -1), None, None, *ctx.matrix.of_weights(of_gates, h_before)


def _backwards(*sequences: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*sequences, strict=True))[::-1]
