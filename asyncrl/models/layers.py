"""Layers with orthogonal initialisation, in the memory layouts that are fastest on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from asyncrl.config.settings import ModelSettings
from asyncrl.models.dense import Dense, Mlp
from asyncrl.models.spectral_norm import SpectralConv2d

_INIT_ENABLED = ContextVar("init_enabled", default=True)


@contextmanager
def skip_init() -> Iterator[None]:
    """Skip the orthogonal initialisation of layers built in this context, and restore torch's global RNG after it."""
    token = _INIT_ENABLED.set(False)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        _INIT_ENABLED.reset(token)


class _ChannelNorm(nn.LayerNorm):
    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def activation(settings: ModelSettings, size: int, images: bool = False, inplace: bool = True) -> nn.Module:
    """The nonlinearity, with layer norm if enabled, for `size` units or image channels."""
    nonlinearity = {"relu": nn.ReLU(inplace), "elu": nn.ELU(inplace=inplace), "tanh": nn.Tanh()}[settings.nonlinearity]
    norm = _ChannelNorm if images else nn.LayerNorm
    return nn.Sequential(norm(size), nonlinearity) if settings.layer_norm else nonlinearity


def dense(inputs: int, outputs: int, gain: float) -> Dense:
    layer = Dense(inputs, outputs)
    _initialize(layer, gain)
    # Stored transposed, the matmul with a small batch needs no repacking and is about a third faster.
    layer.weight.data = layer.weight.data.t().contiguous().t()
    return layer


def convolution(
    inputs: int, outputs: int, kernel: int, stride: int, padding: int, gain: float, spectral_norm: bool = False
) -> nn.Conv2d:
    layer = (SpectralConv2d if spectral_norm else nn.Conv2d)(inputs, outputs, kernel, stride, padding)
    _initialize(layer, gain)
    layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return layer


def mlp(
    inputs: int, sizes: tuple[int, ...], settings: ModelSettings, layer: Callable[[int, int], nn.Module] | None = None
) -> Mlp:
    layers: list[nn.Module] = []
    for size in sizes:
        layers += [layer(inputs, size) if layer else dense(inputs, size, settings.policy_init_gain)]
        layers += [activation(settings, size)]
        inputs = size
    return Mlp(*layers)


def _initialize(layer: nn.Linear | nn.Conv2d, gain: float) -> None:
    assert layer.bias is not None
    if _INIT_ENABLED.get():
        nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
