"""Small grids, such as boards: embeddings of their codes, then 3x3 convolutions.

Each convolution is a matmul on patches, which a fused program can run. Tensors are [C, H, W, N]: with the batch as the
last axis, every loop is long, however few cells and channels there are.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from asyncrl.config.settings import ModelSettings
from asyncrl.core.spaces import Grid
from asyncrl.models.layers import activation, dense
from asyncrl.models.normalizer import Normalizer
from asyncrl.ops.statistics import AllReduce

_KERNEL = 3
_OFFSETS = tuple(itertools.product(range(_KERNEL), repeat=2))
_MIN_UNPADDED_SIDE = 5
_MIN_EMBEDDING_SIZE, _MAX_EMBEDDING_SIZE = 8, 32
_MIN_VARIANCE = 0.04
"""It limits a rare flag to 5, as other observations are clipped."""
_MAX_ONE_HOT_CODES, _ONE_HOT_BITS = 32, 4


def _code_widths(grid: Grid) -> tuple[int, int]:
    """How many one-hot features and how many bits stand for a code.

    Envs often declare 256 codes and use a dozen, so of a wide range only the lowest bits are one-hot.
    """
    if len(grid.codes) <= _MAX_ONE_HOT_CODES:
        return len(grid.codes), 0
    return 2**_ONE_HOT_BITS, (len(grid.codes) - 1).bit_length() - _ONE_HOT_BITS


class Cells(nn.Module):
    """[N, ...] grids as floats [C, H, W, N]. Each channel of codes becomes several channels of flags.

    If `enabled`, each channel is standardised by its running mean over all cells, which also gives a flag's variance.
    """

    def __init__(self, grid: Grid, enabled: bool) -> None:
        super().__init__()
        self._grid, self.enabled = grid, enabled
        self.statistics = Normalizer((grid.channels * (sum(_code_widths(grid)) or 1),), enabled)

    def forward(self, x: Tensor) -> Tensor:
        x = self._channels(x)
        if not self.enabled:
            return x
        mean = self.statistics.mean.float().view(-1, 1, 1, 1)
        scale = (mean.abs() * (1 - mean.abs())).clamp(min=_MIN_VARIANCE).rsqrt()
        return torch.addcmul(-mean * scale, x, scale)

    @torch.no_grad()
    def update(self, x: Tensor, valid: Tensor, all_reduce: AllReduce) -> None:
        """Merge in the valid timesteps of x [T, B, ...]."""
        means = self._channels(x.flatten(0, 1)).flatten(1, 2).mean(1)
        self.statistics.update(means.t().unflatten(0, valid.shape), valid, all_reduce)

    def _channels(self, x: Tensor) -> Tensor:
        g = self._grid
        x = x.flatten(1).float().t().contiguous().view(g.planes, g.height, g.width, g.channels // g.planes, -1)
        x = x.permute(0, 3, 1, 2, 4).contiguous().flatten(0, 1)
        if not g.codes:
            return x
        x, (one_hot, bits) = x - g.codes.start, _code_widths(g)
        high_bits = []
        for bit in reversed(range(_ONE_HOT_BITS, _ONE_HOT_BITS + bits)):
            high_bits.append(x >= 2**bit)
            x = x - high_bits[-1] * float(2**bit)
        return torch.cat([*(x == code for code in range(one_hot)), *high_bits]).float()


class _Patches(torch.autograd.Function):
    """[C, H, W, N] to [9 C, H - 2, W - 2, N]. Autograd's own backward pass would allocate a grid for each slice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape, height, width = x.shape, x.shape[1] - _KERNEL + 1, x.shape[2] - _KERNEL + 1
        return torch.cat([x[:, i : i + height, j : j + width] for i, j in _OFFSETS])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        grad_x, (_, height, width, _) = grad.new_zeros(ctx.shape), grad.shape
        for (i, j), part in zip(_OFFSETS, grad.chunk(len(_OFFSETS)), strict=True):
            grad_x[:, i : i + height, j : j + width].add_(part)
        return grad_x


class GridEncoder(nn.Module):
    """From `Cells` to [N, size]. A grid that a convolution would leave with fewer than 3 cells a side is padded."""

    def __init__(self, grid: Grid, settings: ModelSettings) -> None:
        super().__init__()
        channels, height, width = grid.channels, grid.height, grid.width
        self.embedding, self.floats_per_grid = None, 0
        if grid.codes:
            inputs = channels * sum(_code_widths(grid))
            channels = min(max(2 * channels, _MIN_EMBEDDING_SIZE), _MAX_EMBEDDING_SIZE)
            self.embedding = nn.Parameter(torch.randn(inputs, channels) * (0.25 / math.sqrt(grid.channels)))
            self.floats_per_grid = height * width * (inputs + channels)
        self.convolutions, self.activations = nn.ModuleList(), nn.ModuleList()
        self._padded: list[bool] = []
        self._layer_norm = settings.layer_norm
        for filters in settings.encoder_grid_filters:
            self._padded.append(min(height, width) < _MIN_UNPADDED_SIDE)
            if not self._padded[-1]:
                height, width = height - _KERNEL + 1, width - _KERNEL + 1
            self.convolutions.append(dense(len(_OFFSETS) * channels, filters, settings.policy_init_gain))
            self.activations.append(activation(settings, filters))
            self.floats_per_grid += height * width * (len(_OFFSETS) * channels + filters)
            channels = filters
        self.size = height * width * channels

    def forward(self, x: Tensor) -> Tensor:
        if self.embedding is not None:
            x = (self.embedding.t() @ x.flatten(1)).unflatten(1, x.shape[1:])
        layer: Any
        for layer, activate, padded in zip(self.convolutions, self.activations, self._padded, strict=True):
            patches = _Patches.apply(functional.pad(x, (0, 0, 1, 1, 1, 1)) if padded else x)
            x = layer.weight @ patches.flatten(1) + layer.bias.unsqueeze(1)
            x = activate(x.t()).t() if self._layer_norm else activate(x)
            x = x.unflatten(1, patches.shape[1:])
        return x.flatten(0, 2).t()
