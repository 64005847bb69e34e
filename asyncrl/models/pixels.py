"""The first convolution, which reads pixels as they are stored.

Pixels as floats would be the largest activations by far. So they are kept only if they are few enough to stay in
cache. Otherwise the backward pass converts them again, which is cheaper than fetching four times the bytes.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

_MAX_CACHED_IMAGES = 32


class Preprocessing(NamedTuple):
    """Linear pixel preprocessing. All but the centring is folded into the first layer's weights, which is cheaper."""

    mean: float = 0.0
    scale: float = 1.0
    frames: int = 1
    motion_gain: float = 1.0
    color_gain: float = 1.0
    patch_mean_gain: float = 1.0

    def fold_into(self, weight: Tensor) -> Tensor:
        """Fold the scale and gains into `weight` [outputs, frames * colours, H, W], for use on centred pixels."""
        weight = weight.unflatten(1, (self.frames, -1))
        for axis, gain in ((1, self.motion_gain), (2, self.color_gain)):
            if gain != 1 and weight.shape[axis] > 1:
                shared = weight.mean(axis, keepdim=True)
                weight = shared + gain * (weight - shared)
        if self.patch_mean_gain != 1:
            weight = weight + (self.patch_mean_gain - 1) * weight.mean((3, 4), keepdim=True)
        return weight.flatten(1, 2) / self.scale


def convolve_pixels(chunks: Sequence[Tensor], layer: nn.Conv2d, preprocessing: Preprocessing) -> Iterator[Tensor]:
    """Preprocess pixels and apply `layer`, in bf16 under autocast. Each chunk is [N, C, H, W] and gets no gradient."""
    assert layer.bias is not None
    device = layer.weight.device.type
    dtype = torch.bfloat16 if device != "meta" and torch.is_autocast_enabled(device) else torch.float32
    weight, bias = preprocessing.fold_into(layer.weight).to(dtype), layer.bias.to(dtype)
    mean = preprocessing.mean
    for pixels in chunks:
        if weight.requires_grad:
            yield _Convolution.apply(pixels, weight, bias, mean, layer.stride, layer.padding)
        else:
            yield functional.conv2d(_centred(pixels, mean, dtype), weight, bias, layer.stride, layer.padding)


def _centred(pixels: Tensor, mean: float, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_exporting():
        return pixels.to(dtype) - mean
    if pixels.is_cpu and pixels.stride(3) == 1:  # copying plane by plane is three times as fast as a transposing copy
        x = torch.empty_like(pixels, dtype=dtype, memory_format=torch.channels_last)
        for destination, plane in zip(x.unbind(1), pixels.unbind(1), strict=True):
            destination.copy_(plane)
    else:
        x = pixels.to(dtype, memory_format=torch.channels_last, copy=True)
    return x.sub_(mean) if mean else x


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pixels: Tensor, weight: Tensor, bias: Tensor, mean: float, stride: Any, padding: Any
    ) -> Tensor:
        x, ctx.centred = _centred(pixels, mean, weight.dtype), len(pixels) <= _MAX_CACHED_IMAGES
        ctx.save_for_backward(x if ctx.centred else pixels, weight)
        ctx.mean, ctx.stride, ctx.padding = mean, stride, padding
        return functional.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pixels, weight = ctx.saved_tensors
        x, output_mask = pixels if ctx.centred else _centred(pixels, ctx.mean, weight.dtype), (False, True, True)
        _, weight_grad, bias_grad = torch.ops.aten.convolution_backward(
            grad, x, weight, [len(weight)], ctx.stride, ctx.padding, (1, 1), False, (0, 0), 1, output_mask
        )
        return None, weight_grad, bias_grad, None, None, None
