"""Small grids, such as boards: embeddings of their codes, then 3x3 convolutions.

Each convolution is a matmul on patches. At these sizes that is faster than torch's, and a fused program can run it.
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

_KERNEL = 3
_MIN_UNPADDED_SIDE = 5
_EMBEDDING_SIZE = 16
_RANDOM_CODES = 32


class Cells(nn.Module):
    """[N, ...] grids as [N, H, W, C]: floats, or for codes the rows of a `CodeEmbedding`."""

    offsets: Tensor

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self._grid = grid
        if grid.codes:
            offsets = torch.arange(grid.channels) * len(grid.codes) - grid.codes.start
            self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        g = self._grid
        x = x.reshape(x.shape[0], g.planes, g.height, g.width, -1).permute(0, 2, 3, 1, 4).flatten(3)
        return x.long().clamp(g.codes[0], g.codes[-1]) + self.offsets if g.codes else x.float()


class CodeEmbedding(nn.Module):
    """The sum of one vector for each channel's code.

    The low codes start as unrelated vectors. The others start along a line, since they are more often intensities.
    """

    def __init__(self, channels: int, codes: int) -> None:
        super().__init__()
        table = torch.randn(channels, 1, _EMBEDDING_SIZE) * torch.linspace(0, 1, codes).unsqueeze(1)
        table[:, :_RANDOM_CODES].normal_()
        # Flat, or SOAP would find the principal axes of hundreds of codes that never occur.
        self.table = nn.Parameter(table.flatten() * (0.5 / math.sqrt(channels)))

    def forward(self, rows: Tensor) -> Tensor:
        table = self.table.view(-1, _EMBEDDING_SIZE)
        first, *others = (table.index_select(0, channel) for channel in rows.flatten(0, 2).unbind(1))
        return sum(others, first).view(*rows.shape[:3], _EMBEDDING_SIZE)


class _Patches(torch.autograd.Function):
    """[N, H, W, C] to [N, H - 2, W - 2, 9 C]. Autograd's own backward pass would allocate a grid for each slice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = _, height, _, channels = x.shape
        rows = x.flatten(2).unfold(2, _KERNEL * channels, channels)
        return torch.cat([rows[:, i : i + height - _KERNEL + 1] for i in range(_KERNEL)], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        grad_x, (_, height, width, _) = grad.new_zeros(ctx.shape), grad.shape
        for (i, j), part in zip(itertools.product(range(_KERNEL), repeat=2), grad.chunk(_KERNEL**2, -1), strict=True):
            grad_x[:, i : i + height, j : j + width].add_(part)
        return grad_x


class GridEncoder(nn.Module):
    """From `Cells` to [N, size]. A grid that a convolution would leave with fewer than 3 cells a side is padded."""

    def __init__(self, grid: Grid, settings: ModelSettings) -> None:
        super().__init__()
        self.embedding = CodeEmbedding(grid.channels, len(grid.codes)) if grid.codes else nn.Identity()
        channels, height, width = _EMBEDDING_SIZE if grid.codes else grid.channels, grid.height, grid.width
        self.convolutions, self.activations = nn.ModuleList(), nn.ModuleList()
        self._padded: list[bool] = []
        self.floats_per_grid = 0
        for filters in settings.encoder_grid_filters:
            self._padded.append(min(height, width) < _MIN_UNPADDED_SIDE)
            if not self._padded[-1]:
                height, width = height - _KERNEL + 1, width - _KERNEL + 1
            self.convolutions.append(dense(_KERNEL**2 * channels, filters, settings.policy_init_gain))
            self.activations.append(activation(settings, filters))
            self.floats_per_grid += height * width * (_KERNEL**2 * channels + filters)
            channels = filters
        self.size = height * width * channels

    def forward(self, cells: Tensor) -> Tensor:
        x = self.embedding(cells)
        for convolve, activate, padded in zip(self.convolutions, self.activations, self._padded, strict=True):
            patches = _Patches.apply(functional.pad(x, (0, 0, 1, 1, 1, 1)) if padded else x)
            x = activate(convolve(patches.flatten(0, 2))).view(*patches.shape[:3], -1)
        return x.flatten(1)
