"""A plain stack of convolutions on pixels, as fixed-point products."""

import functools

import torch
from torch import Tensor, nn

from asyncrl.models.kernels.fixed_point import ACTIVATIONS, MOST_SUMMED, MOST_VALUES, PANEL, Int16Matmul, Patches
from asyncrl.models.pixels import Preprocessing


def fits(layers: list[nn.Module], shape: tuple[int, int, int], planar: bool) -> bool:
    """`shape` is an image's channels, height and width. `planar` says that each channel is stored apart."""
    channels, height, width = shape
    if len(layers) % 2 or channels * height * width > MOST_VALUES:
        return False
    for layer, activation in zip(layers[::2], layers[1::2], strict=True):
        if not (isinstance(layer, nn.Conv2d) and layer.padding == (0, 0) and type(activation) in ACTIVATIONS):
            return False
        height, width = _sides(layer, height, width)
        run, planar = layer.kernel_size[1] * (1 if planar else layer.in_channels), False
        too_long = max(height * width, layer.weight[0].numel()) > MOST_SUMMED
        if run % 2 or layer.out_channels % PANEL or too_long or layer.out_channels * height * width > MOST_VALUES:
            return False
    return True


def products(
    layers: list[nn.Module], shape: tuple[int, int, int], planar: bool, preparation: Preprocessing
) -> list[Int16Matmul]:
    """One for each convolution with its activation. The first takes flat pixels, and all give channels-last."""
    made, (_, height, width) = list[Int16Matmul](), shape
    for layer, activation in zip(layers[::2], layers[1::2], strict=True):
        assert isinstance(layer, nn.Conv2d) and layer.bias is not None
        weight = layer.weight if made else preparation.fold_into(layer.weight)
        matrix, bias = (weight if planar else weight.permute(0, 2, 3, 1)).flatten(1).t(), layer.bias
        if not made:  # pixels go in as the whole numbers that they are
            bias = bias - preparation.mean * matrix.sum(0)
        patches = _patches(layer.in_channels, height, width, layer.kernel_size[0], layer.stride[0], planar)
        made.append(Int16Matmul(matrix, bias, type(activation), patches))
        (height, width), planar = _sides(layer, height, width), False
    return made


def flat_pixels(images: Tensor, planar: bool) -> Tensor:
    return (images if planar else images.permute(0, 2, 3, 1)).flatten(1)


def _sides(layer: nn.Conv2d, height: int, width: int) -> tuple[int, int]:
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
