"""A dense layer that is applied at every step of a sequence.

Left to itself, autograd would form a gradient the size of the weights at each step and add them all up, which
is bound by memory. Here each step keeps its input and its output's gradient, and one product does the rest.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Layer = Callable[[Tensor], Tensor]
_Tape = list[tuple[Tensor, Tensor]]


def reused(layer: nn.Linear) -> Layer:
    """A function with the values and gradients of `layer`, for [B, N] inputs within one forward pass."""
    device = layer.weight.device.type
    dtype = torch.bfloat16 if device != "meta" and torch.is_autocast_enabled(device) else layer.weight.dtype
    tape: _Tape = []
    weight, bias = _Gather.apply(layer.weight.to(dtype), layer.bias.to(dtype), tape)
    for_backward = weight.detach().contiguous()  # each direction is fastest in its own layout
    return lambda x: _Step.apply(x.to(dtype), weight, bias, for_backward, tape)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, for_backward: Tensor, tape: _Tape) -> Tensor:
        ctx.save_for_backward(x, for_backward)
        ctx.tape = tape
        return functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        ctx.tape.append((x, grad))
        return grad @ weight, None, None, None, None


class _Gather(torch.autograd.Function):
    """Every step uses its outputs, so its backward runs after theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, tape: _Tape) -> tuple[Tensor, Tensor]:
        ctx.tape = tape
        ctx.set_materialize_grads(False)
        return weight.view_as(weight), bias.view_as(bias)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, grads = (torch.cat(parts) for parts in zip(*ctx.tape, strict=True))
        ctx.tape.clear()
        return (inputs.t() @ grads).t(), grads.sum(0), None
