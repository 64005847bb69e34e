"""The GRU and LSTM over a whole sequence, with explicit backward passes.

Autograd would record dozens of small operations for each step, and form a gradient the size of the weights at each
one. Here, whatever does not depend on the next step is computed once for the whole sequence.

`inputs` [T, B, gates * size] are the projected features. `keep` [T, B, 1] is 0 where the state is reset. Only the
matmuls of `RecurrentWeights` may be in lower precision.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from asyncrl.models.kernels.fixed_point import Int16Matmul

_sigmoid_backward, _tanh_backward = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward
"""(grad, output) -> grad times the function's derivative, given its output."""

_Tape = list[tuple[Tensor, ...]]


class RecurrentWeights:
    """The forward and backward matmuls of the state-to-gates weights. All take and return fp32."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.weight, self.bias = weight, bias

    def gates(self, states: Tensor) -> Tensor:
        return functional.linear(states, self.weight, self.bias).float()

    def grad_states(self, grad_gates: Tensor) -> Tensor:
        return (grad_gates.flatten(1).to(self.weight.dtype) @ self._row_major).float()

    def grad_weights(self, grad_gates: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        flat, dtype = grad_gates.flatten(2).flatten(0, 1), self.weight.dtype
        return (states.flatten(0, 1).t().to(dtype) @ flat.to(dtype)).t(), flat.sum(0)

    @cached_property
    def _row_major(self) -> Tensor:
        return self.weight.contiguous()  # each direction is fastest with the weights in its own layout


class Int16RecurrentWeights(RecurrentWeights):
    def __init__(self, weight: Tensor, bias: Tensor, matmul: Int16Matmul) -> None:
        super().__init__(weight, bias)
        self._matmul = matmul

    def gates(self, states: Tensor) -> Tensor:
        return self._matmul(states)

    def grad_states(self, grad_gates: Tensor) -> Tensor:
        return self._backward_matmul(grad_gates.flatten(1))

    def grad_weights(self, grad_gates: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        flat = grad_gates.flatten(2).flatten(0, 1)
        _, grad_matrix, grad_bias = self._matmul.backward(states.flatten(0, 1), None, flat, needs_grad_x=False)
        return grad_matrix.t(), grad_bias

    @cached_property
    def _backward_matmul(self) -> Int16Matmul:
        return Int16Matmul(self.weight, torch.zeros(self.weight.shape[1]))


class _Recurrence(torch.autograd.Function):
    @classmethod
    def run(cls, inputs: Tensor, state: Tensor, keep: Tensor, weights: RecurrentWeights) -> tuple[Tensor, Tensor]:
        """The outputs [T, B, size] and the last state."""
        if torch.is_grad_enabled() and weights.weight.requires_grad:
            return cls.apply(inputs, state, keep, weights, weights.weight, weights.bias)
        return cls.steps(inputs, state, keep, weights, None)

    @staticmethod
    def steps(
        inputs: Tensor, state: Tensor, keep: Tensor, weights: RecurrentWeights, tape: _Tape | None
    ) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    @classmethod
    def forward(cls, ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        inputs, state, keep, ctx.weights, *_ = arguments
        tape: _Tape = []
        result = cls.steps(inputs, state, keep, ctx.weights, tape)
        ctx.save_for_backward(keep, *map(torch.stack, zip(*tape, strict=True)))
        return result


class GruFunction(_Recurrence):
    @staticmethod
    def steps(
        inputs: Tensor, state: Tensor, keep: Tensor, weights: RecurrentWeights, tape: _Tape | None
    ) -> tuple[Tensor, Tensor]:
        if tape is None and _has_fused_cells(state):
            return _fused_gru_steps(inputs, state, keep, weights)
        split, outputs = 2 * state.shape[-1], []
        for x_gates, x_new, keep_t in zip(inputs[..., :split], inputs[..., split:], keep, strict=True):
            h_prev = state * keep_t
            h_gates, h_new = weights.gates(h_prev).split(split, -1)
            reset, update = (x_gates + h_gates).sigmoid_().chunk(2, -1)
            new = torch.addcmul(x_new, reset, h_new).tanh_()
            outputs.append(state := torch.lerp(new, h_prev, update))
            if tape is not None:
                tape.append((h_prev, h_new, reset, update, new))
        return torch.stack(outputs), state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_outputs: Tensor, grad_state: Tensor) -> tuple[Tensor | None, ...]:
        keep, h_prev, h_new, reset, update, new = ctx.saved_tensors
        d_new = _tanh_backward(1 - update, new)
        derivatives = _sigmoid_backward(d_new * h_new, reset), _sigmoid_backward(h_prev - new, update), d_new * reset
        grad_gates, grad_hidden = torch.stack(derivatives, 2), grad_outputs.clone()
        for grad_h, gates, z, keep_t in _reversed_steps(grad_hidden, grad_gates, update, keep):
            gates.mul_(grad_h.add_(grad_state).unsqueeze(1))
            grad_state = ctx.weights.grad_states(gates).addcmul_(grad_h, z).mul_(keep_t)
        grad_weights = ctx.weights.grad_weights(grad_gates, h_prev)
        torch.mul(d_new, grad_hidden, out=grad_gates[:, :, 2])
        return grad_gates.flatten(2), grad_state, None, None, *grad_weights


class LstmFunction(_Recurrence):
    """The state is [h, c]."""

    @staticmethod
    def steps(
        inputs: Tensor, state: Tensor, keep: Tensor, weights: RecurrentWeights, tape: _Tape | None
    ) -> tuple[Tensor, Tensor]:
        if tape is None and _has_fused_cells(state):
            return _fused_lstm_steps(inputs, state, keep, weights)
        (h, c), outputs = state.chunk(2, -1), []
        for x, keep_t in zip(inputs, keep, strict=True):
            h_prev, c_prev = h * keep_t, c * keep_t
            preactivations = x + weights.gates(h_prev)
            gates, new = preactivations.sigmoid(), preactivations.chunk(4, -1)[2].contiguous().tanh()
            input_gate, forget_gate, _, output_gate = gates.chunk(4, -1)
            c = (forget_gate * c_prev).addcmul_(input_gate, new)
            tanh_c = c.tanh()
            outputs.append(h := output_gate * tanh_c)
            if tape is not None:
                tape.append((h_prev, c_prev, gates, new, tanh_c))
        return torch.stack(outputs), torch.cat((h, c), -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_outputs: Tensor, grad_state: Tensor) -> tuple[Tensor | None, ...]:
        keep, h_prev, c_prev, gates, new, tanh_c = ctx.saved_tensors
        input_gate, forget_gate, _, output_gate = gates.chunk(4, -1)
        derivatives = (
            _sigmoid_backward(new, input_gate),
            _sigmoid_backward(c_prev, forget_gate),
            _tanh_backward(input_gate, new),
        )
        grad_gates = torch.stack((*derivatives, _sigmoid_backward(tanh_c, output_gate)), 2)
        grad_h, grad_c = grad_state.chunk(2, -1)
        factors = (
            grad_gates,
            grad_gates[:, :, :3],
            grad_gates[:, :, 3],
            _tanh_backward(output_gate, tanh_c),
            forget_gate * keep,
        )
        for step in _reversed_steps(grad_outputs, keep, *factors):
            grad_output, keep_t, grad_all_gates, grad_cell_gates, grad_output_gate, dh_dc, dc_dc_prev = step
            grad_h = grad_h + grad_output
            grad_c = torch.addcmul(grad_c, grad_h, dh_dc)
            grad_cell_gates.mul_(grad_c.unsqueeze(1))
            grad_output_gate.mul_(grad_h)
            grad_h, grad_c = ctx.weights.grad_states(grad_all_gates).mul_(keep_t), grad_c.mul_(dc_dc_prev)
        grad_weights = ctx.weights.grad_weights(grad_gates, h_prev)
        return grad_gates.flatten(2), torch.cat((grad_h, grad_c), -1), None, None, *grad_weights


def _has_fused_cells(state: Tensor) -> bool:
    """CUDA has one kernel for all of a cell's gates. cuDNN's whole sequences cannot reset the state midway."""
    return state.is_cuda


def _fused_gru_steps(inputs: Tensor, state: Tensor, keep: Tensor, weights: RecurrentWeights) -> tuple[Tensor, Tensor]:
    outputs = []
    for x, keep_t in zip(inputs, keep, strict=True):
        h_prev = state * keep_t
        outputs.append(state := _in_fp32(torch.ops.aten._thnn_fused_gru_cell, x, weights.gates(h_prev), h_prev)[0])
    return torch.stack(outputs), state


def _fused_lstm_steps(inputs: Tensor, state: Tensor, keep: Tensor, weights: RecurrentWeights) -> tuple[Tensor, Tensor]:
    (h, c), outputs = state.chunk(2, -1), []
    for x, keep_t in zip(inputs, keep, strict=True):
        h, c, _ = _in_fp32(torch.ops.aten._thnn_fused_lstm_cell, x, weights.gates(h * keep_t), c * keep_t)
        outputs.append(h)
    return torch.stack(outputs), torch.cat((h, c), -1)


def _in_fp32(cell: Any, *arguments: Tensor) -> tuple[Tensor, ...]:
    with torch.autocast(arguments[0].device.type, enabled=False):  # it would round the state to bf16
        return cell(*arguments)


def _reversed_steps(*sequences: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*sequences, strict=True))[::-1]
