"""A plain stack of convolutions on pixels, as int16 matmuls. It may end with a max pool."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from asyncrl.models.kernels.fixed_point import ACTIVATIONS, MAX_IMAGE_VALUES, MAX_SUM_TERMS, PANEL, Int16Matmul, Patches
from asyncrl.models.pixels import Preprocessing

Stage = Callable[[Tensor], Tensor]


def is_supported(layers: list[nn.Module], shape: tuple[int, int, int], planar: bool) -> bool:
    """Whether the kernels support these layers. `shape` is [C, H, W], and `planar` means channels-first storage."""
    channels, height, width = shape
    layers, _ = _split_off_pool(layers)
    if len(layers) % 2 or channels * height * width > MAX_IMAGE_VALUES:
        return False
    for layer, activation in zip(layers[::2], layers[1::2], strict=True):
        if not (isinstance(layer, nn.Conv2d) and layer.padding == (0, 0) and type(activation) in ACTIVATIONS):
            return False
        height, width = _output_size(layer, height, width)
        contiguous_taps, planar = layer.kernel_size[1] * (1 if planar else layer.in_channels), False
        too_long = max(height * width, layer.weight[0].numel()) > MAX_SUM_TERMS
        if (
            contiguous_taps % 2
            or layer.out_channels % PANEL
            or too_long
            or layer.out_channels * height * width > MAX_IMAGE_VALUES
        ):
            return False
    return True


def stages(
    layers: list[nn.Module], shape: tuple[int, int, int], planar: bool, preprocessing: Preprocessing
) -> list[Stage]:
    """A matmul for each convolution and its activation, then any pool.

    The first takes flat pixels, and all give flat channels-last maps.
    """
    result, (_, height, width) = list[Stage](), shape
    layers, pool = _split_off_pool(layers)
    for layer, activation in zip(layers[::2], layers[1::2], strict=True):
        assert isinstance(layer, nn.Conv2d) and layer.bias is not None
        weight = layer.weight if result else preprocessing.fold_into(layer.weight)
        matrix, bias = (weight if planar else weight.permute(0, 2, 3, 1)).flatten(1).t(), layer.bias
        if not result:  # pixels enter as raw integers, so the centring moves into the bias
            bias = bias - preprocessing.mean * matrix.sum(0)
        patches = _patches(layer.in_channels, height, width, layer.kernel_size[0], layer.stride[0], planar)
        result.append(Int16Matmul(matrix, bias, type(activation), patches))
        (height, width), planar = _output_size(layer, height, width), False
    if pool is not None:
        result.append(functools.partial(_pool_flat_maps, pool, height, width))
    return result


def flat_pixels(images: Tensor, planar: bool) -> Tensor:
    return (images if planar else images.permute(0, 2, 3, 1)).flatten(1)


def _split_off_pool(layers: list[nn.Module]) -> tuple[list[nn.Module], nn.MaxPool2d | None]:
    *before, last = layers
    return (before, last) if isinstance(last, nn.MaxPool2d) else (layers, None)


def _pool_flat_maps(pool: nn.MaxPool2d, height: int, width: int, x: Tensor) -> Tensor:
    return pool(x.unflatten(1, (height, width, -1)).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)


def _output_size(layer: nn.Conv2d, height: int, width: int) -> tuple[int, int]:
    kernel, stride = layer.kernel_size[0], layer.stride[0]
    return (height - kernel) // stride + 1, (width - kernel) // stride + 1


@functools.cache
def _patches(channels: int, height: int, width: int, kernel: int, stride: int, planar: bool) -> Patches:
    index = torch.arange(channels * height * width, dtype=torch.int32)
    index = index.view(channels, height, width) if planar else index.view(height, width, channels).permute(2, 0, 1)
    corners, window = (
        index[0, : height - kernel + 1 : stride, : width - kernel + 1 : stride],
        index[:, :kernel, :kernel],
    )
    taps = window if planar else window.permute(1, 2, 0)
    return Patches(index.numel(), channels, corners.flatten().contiguous(), taps.flatten().contiguous())
