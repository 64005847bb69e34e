"""A dense layer that is fast when its weights far outnumber a batch's activations.

Autograd would write each gradient to a new matrix and then add that to the old one. For a small batch, the memory
traffic takes several times as long as the arithmetic. Here the product is added where the gradient already lies.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from asyncrl.models.fixed_point import MOST_SUMMED, PANEL, Product, Rounding

WIDE = 2**17
"""The fewest weights for which it pays."""
_ROWS_TO_ROUND_FOR = 192


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Where `weight.grad` exists, a backward pass adds to it directly, so `torch.autograd.grad` would not see it."""
    in_place = weight.numel() >= WIDE and weight.grad is not None and x.is_cpu and torch.is_grad_enabled()
    if in_place and not torch.is_autocast_enabled("cpu"):
        return _AddsInPlace.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


class WideLinear(nn.Linear):
    _rounding: Rounding[Product] | None = None

    def use_fixed_point(self, frozen: bool) -> None:
        if all(side % PANEL == 0 and side <= MOST_SUMMED for side in self.weight.shape):
            self._rounding = Rounding(frozen)

    def fixed_point(self, rows: int) -> Product | None:
        """The layer as a product, if that pays for this many rows. torch's own spreads better over threads."""
        rounding = self._rounding
        if rounding and (rounding.frozen or rows >= _ROWS_TO_ROUND_FOR) and torch.get_num_threads() == 1:
            return rounding.of([self.weight], lambda: Product(self.weight.t(), self.bias))
        return None

    def forward(self, x: Tensor) -> Tensor:
        if product := self.fixed_point(x.numel() // self.in_features):
            return product(x) if x.dim() == 2 else product(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        return linear(x, self.weight, self.bias)


class _AddsInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        out = x.new_empty((*x.shape[:-1], len(bias)))  # not a view, so that an activation may work in place
        torch.addmm(bias, x.flatten(0, -2), weight.t(), out=out.flatten(0, -2))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        [x] = ctx.saved_tensors
        ctx.weight.grad.t().addmm_(x.flatten(0, -2).t(), flat := grad.flatten(0, -2))
        return grad @ ctx.weight if ctx.needs_input_grad[0] else None, None, flat.sum(0)
