"""Dense layers that take the fastest way for their size and precision."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from asyncrl.models.kernels.fixed_point import ACTIVATIONS, MOST_SUMMED, PANEL, Int16Matmul, QuantizedWeights
from asyncrl.models.kernels.wide_linear import linear

_ROWS_TO_ROUND_FOR = 192


class Dense(nn.Linear):
    _rounding: QuantizedWeights[Int16Matmul] | None = None

    def use_fixed_point(self, frozen: bool) -> None:
        if self.out_features % PANEL == 0 and max(self.weight.shape) <= MOST_SUMMED:
            self._rounding = QuantizedWeights(frozen)

    def fixed_point(self, rows: int, activation: type[nn.Module] = nn.Identity) -> Int16Matmul | None:
        """The layer as a product, if that pays for this many rows. torch's own spreads better over threads."""
        rounding = self._rounding
        if rounding and (rounding.frozen or rows >= _ROWS_TO_ROUND_FOR) and torch.get_num_threads() == 1:
            return rounding.of([self.weight], lambda: Int16Matmul(_padded(self.weight).t(), self.bias, activation))
        return None

    def forward(self, x: Tensor, activation: nn.Module | None = None) -> Tensor:
        fused = type(activation) if activation and type(activation) in ACTIVATIONS else nn.Identity
        if product := self.fixed_point(x.numel() // self.in_features, fused):
            y = product(_padded(x)) if x.dim() == 2 else product(_padded(x.flatten(0, -2))).unflatten(0, x.shape[:-1])
            return activation(y) if activation and fused is nn.Identity else y
        y = linear(x, self.weight, self.bias)
        return activation(y) if activation else y


class Mlp(nn.Sequential):
    """Pairs of a layer and its activation."""

    def use_fixed_point(self, frozen: bool) -> None:
        for layer in self:
            if isinstance(layer, Dense):
                layer.use_fixed_point(frozen)

    def forward(self, x: Tensor) -> Tensor:
        modules = iter(self)
        for layer, activation in zip(modules, modules, strict=True):
            x = layer(x, activation) if isinstance(layer, Dense) else activation(layer(x))
        return x


def _padded(x: Tensor) -> Tensor:
    return functional.pad(x, (0, missing)) if (missing := -x.shape[-1] % PANEL) else x
