"""Dense layers that pick the fastest kernel for their size and precision."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from asyncrl.models.kernels.fixed_point import ACTIVATIONS, MAX_SUM_TERMS, PANEL, Int16Matmul, QuantizedWeights
from asyncrl.models.kernels.wide_linear import linear

_MIN_BATCH_FOR_INT16 = 192


class Dense(nn.Linear):
    _quantized: QuantizedWeights[Int16Matmul] | None = None

    def use_fixed_point(self, frozen: bool) -> None:
        if self.out_features % PANEL == 0 and max(self.weight.shape) <= MAX_SUM_TERMS:
            self._quantized = QuantizedWeights(frozen)

    def fixed_point(self, batch_size: int, activation: type[nn.Module] = nn.Identity) -> Int16Matmul | None:
        """The layer as an int16 matmul, or None where torch's is faster: on small batches, and with several threads."""
        quantized = self._quantized
        if quantized and (quantized.frozen or batch_size >= _MIN_BATCH_FOR_INT16) and torch.get_num_threads() == 1:
            return quantized.get([self.weight], lambda: Int16Matmul(_padded(self.weight).t(), self.bias, activation))
        return None

    def forward(self, x: Tensor, activation: nn.Module | None = None) -> Tensor:
        fused = type(activation) if activation and type(activation) in ACTIVATIONS else nn.Identity
        if matmul := self.fixed_point(x.numel() // self.in_features, fused):
            y = matmul(_padded(x)) if x.dim() == 2 else matmul(_padded(x.flatten(0, -2))).unflatten(0, x.shape[:-1])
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
