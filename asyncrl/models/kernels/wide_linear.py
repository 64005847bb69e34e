"""A dense layer that is fast when its weights far outnumber a batch's activations.

Autograd would write each gradient to a new matrix and then add that to the old one. For a small batch, the memory
traffic takes several times as long as the arithmetic. Here the matmul accumulates into the existing gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

_MIN_WEIGHTS = 2**17
"""The minimum number of weights for which accumulating in place is faster."""


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Where `weight.grad` exists, a backward pass adds to it directly, so `torch.autograd.grad` would not see it."""
    in_place = weight.numel() >= _MIN_WEIGHTS and weight.grad is not None and x.is_cpu and torch.is_grad_enabled()
    if in_place and weight.requires_grad and not torch.is_autocast_enabled("cpu"):
        return _AddsInPlace.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


class _AddsInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        out = x.new_empty((*x.shape[:-1], len(bias)))  # not a view, so that an activation may work in place
        torch.addmm(bias, x.flatten(0, -2), weight.t(), out=out.flatten(0, -2))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        [x] = ctx.saved_tensors
        ctx.weight.grad.t().addmm_(x.flatten(0, -2).t(), flat := grad.flatten(0, -2))
        return grad @ ctx.weight if ctx.needs_input_grad[0] else None, None, flat.sum(0)
