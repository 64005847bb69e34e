"""The stacks of convolutions that `encoder_conv_architecture` names. Each begins with a plain convolution."""

from typing import NamedTuple

from torch import Tensor, nn

from asyncrl.config.settings import ModelSettings
from asyncrl.models.layers import activation, convolution

# Each layer is (filters, kernel, stride, padding).
_PLAIN = {
    "convnet_small": ((16, 8, 4, 0), (32, 4, 2, 0), (64, 3, 2, 0)),
    "convnet_pooled": ((16, 8, 4, 0), (32, 4, 2, 0), (32, 3, 1, 0), (64, 3, 1, 0)),
    "convnet_simple": ((32, 8, 4, 0), (64, 4, 2, 0), (128, 3, 2, 0)),
    "convnet_atari": ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)),
    "convnet_a3c": ((16, 8, 4, 0), (32, 4, 2, 0)),
    "convnet_data_efficient": ((32, 5, 5, 0), (64, 5, 5, 0)),
    "convnet_42": ((16, 4, 2, 1), (32, 4, 2, 2)),  # 42 to 21 to 11; its last layer, 256/11/1, is the dense one
}
_MIN_SIDE_FOR_LARGE_KERNELS = 36
_SMALL_KERNELS = ((4, 2, 0), (3, 2, 0), (3, 1, 0))


class _ResNet(NamedTuple):
    filters: tuple[int, ...]
    spectral_norm: bool = False
    """On the convolutions of the residual branches."""


_RESNETS = {
    "resnet_impala": _ResNet((16, 32, 32)),  # Espeholt et al. 2018
    "resnet_btr": _ResNet((32, 64, 64), spectral_norm=True),  # Clark et al. 2025
}
# On 84x84 frames, resnet_btr's last pool has the windows of the paper's adaptive one, from 11x11 to 6x6.
_END_WITH_MAX_POOL = {"convnet_pooled", "resnet_btr"}


class _Residual(nn.Module):
    def __init__(self, filters: int, settings: ModelSettings, spectral_norm: bool) -> None:
        super().__init__()
        first, second = (
            convolution(filters, filters, 3, 1, 1, settings.policy_init_gain, spectral_norm) for _ in range(2)
        )
        before, between = (activation(settings, filters, images=True, inplace=inplace) for inplace in (False, True))
        self.branch = nn.Sequential(before, first, between, second)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def make_convnet(channels: int, height: int, width: int, settings: ModelSettings) -> tuple[list[nn.Module], list[int]]:
    """Return the layers, and each convolution's activation count for one image. The last is the output size."""
    name, gain = settings.encoder_conv_architecture, settings.policy_init_gain
    layers: list[nn.Module] = []
    sizes = []
    if resnet := _RESNETS.get(name):
        for filters in resnet.filters:
            layers += [convolution(channels, filters, 3, 1, 1, gain), nn.MaxPool2d(3, 2, 1)]
            layers += [_Residual(filters, settings, resnet.spectral_norm) for _ in range(2)]
            sizes.append(filters * height * width)
            channels, height, width = filters, (height + 1) // 2, (width + 1) // 2
            sizes += [filters * height * width] * 8
        layers.append(activation(settings, channels, images=True))
    else:
        for filters, kernel, stride, padding in _plain_plan(name, min(height, width)):
            layers += [convolution(channels, filters, kernel, stride, padding, gain)]
            layers += [activation(settings, filters, images=True)]
            height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
            channels = filters
            sizes.append(channels * height * width)
    if name in _END_WITH_MAX_POOL:
        layers.append(nn.MaxPool2d(3, 2, 1))
        sizes.append(channels * ((height + 1) // 2) * ((width + 1) // 2))
    return layers, sizes


def _plain_plan(name: str, shorter_side: int) -> tuple[tuple[int, ...], ...]:
    """The named layers, with smaller kernels if the image is too small for theirs."""
    plan = _PLAIN[name]
    if plan[0][1] > 4 and shorter_side < max(_receptive_field(plan), _MIN_SIDE_FOR_LARGE_KERNELS):
        return tuple((layer[0], *small) for layer, small in zip(plan, _SMALL_KERNELS, strict=False))
    return plan


def _receptive_field(plan: tuple[tuple[int, ...], ...]) -> int:
    side = 1
    for _, kernel, stride, _ in reversed(plan):
        side = (side - 1) * stride + kernel
    return side
