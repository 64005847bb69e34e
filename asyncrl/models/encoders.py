"""From observations to features: convolutions for each image, and one MLP for the grids' features and other leaves."""

import functools
from collections.abc import Mapping

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from asyncrl.config.settings import Config, ModelSettings
from asyncrl.core.spaces import Leaf, Spaces
from asyncrl.models.convnets import make_convnet
from asyncrl.models.grids import Cells, GridEncoder
from asyncrl.models.kernels import int16_convnet
from asyncrl.models.kernels.fixed_point import QuantizedWeights
from asyncrl.models.kernels.int16_convnet import Stage
from asyncrl.models.layers import mlp
from asyncrl.models.normalizer import Normalizer
from asyncrl.models.pixel_range import PixelRange
from asyncrl.models.pixels import Preprocessing, convolve_pixels
from asyncrl.models.reward_scaler import RewardScaler
from asyncrl.ops.statistics import AllReduce

Timesteps = Mapping[str, Tensor]
"""Trajectory fields, each [T, B, ...]."""

_CPU_CHUNK = 64


def actor_spaces(spaces: Spaces, config: Config) -> Spaces:
    """`spaces` without the observations that only the critic sees."""
    return spaces.for_actor(config.critic_obs_keys) if config.spec.objective == "actor_critic" else spaces


class Inputs(nn.Module):
    """Preprocesses observations for the encoders, and holds the running statistics of observations and rewards."""

    def __init__(self, spaces: Spaces, settings: Config) -> None:
        super().__init__()
        self.leaves = spaces.obs_leaves
        self.actor_leaves = actor_spaces(spaces, settings).obs_leaves
        actor_names = {leaf.name for leaf in self.actor_leaves}
        self.critic_only_leaves = [leaf for leaf in self.leaves if leaf.name not in actor_names]
        self._hidden_from_actor = {leaf.name for leaf in self.critic_only_leaves}
        self.per_leaf = nn.ModuleList(_preprocessor(leaf, settings) for leaf in self.leaves)
        support = min(-settings.v_min, settings.v_max) if settings.distributional == "c51" else 0
        self.rewards = RewardScaler(settings.normalize_rewards, settings.gamma, support if support > 0 else None)

    def forward(self, timesteps: Timesteps, critic: bool = False) -> tuple[list[Tensor], Tensor | None]:
        """Return the images as [T * B, C, H, W] followed by the grids' `Cells`, and any others as one [T * B, N]."""
        images, grids, vectors = [], [], []
        for leaf, preprocess in zip(self.leaves, self.per_leaf, strict=True):
            if leaf.name in self._hidden_from_actor and not critic:
                continue
            x = timesteps[leaf.name].flatten(0, 1)
            if leaf.is_image:
                images.append(_as_channels(preprocess(x), leaf))
            elif isinstance(preprocess, Cells):
                grids.append(preprocess(x))
            else:
                vectors.append(preprocess(x.float() if leaf.dtype == "uint8" else x).reshape(x.shape[0], -1))
        return images + grids, join(vectors) if vectors else None

    def update_statistics(self, timesteps: Timesteps, valid: Tensor, all_reduce: AllReduce) -> None:
        for name, normalizer in self.normalized().items():
            normalizer.update(timesteps[name][: len(valid)], valid, all_reduce)
        if self.rewards.enabled:
            self.rewards.update(
                timesteps["reward"][: len(valid)], timesteps["terminated"][: len(valid)], valid, all_reduce
            )

    def measured_fields(self) -> tuple[str, ...]:
        """The fields that `update_statistics` reads."""
        return (*self.normalized(), *(("reward", "terminated") if self.rewards.enabled else ()))

    def normalized(self) -> dict[str, Normalizer | PixelRange | Cells]:
        """The normaliser of each observation field that has running statistics."""
        pairs = zip(self.leaves, self.per_leaf, strict=True)
        return {
            leaf.name: x
            for leaf, x in pairs
            if isinstance(x, PixelRange) or (isinstance(x, Normalizer | Cells) and x.enabled)
        }


def _preprocessor(leaf: Leaf, settings: ModelSettings) -> nn.Module:
    if grid := settings.grid_of(leaf):
        return Cells(grid, settings.normalize_input)
    if leaf.choices:
        return OneHot(leaf.choices, leaf.start.ravel().tolist())
    if not _is_pixels(leaf):
        return Normalizer(leaf.shape, settings.normalize_input)
    assert isinstance(leaf.space, Box)
    return (
        PixelRange(int(leaf.space.low.min()), int(leaf.space.high.max())) if settings.stretch_pixels else nn.Identity()
    )


class OneHot(nn.Module):
    """[N, ...] indices to [N, sum of choices]."""

    offsets: Tensor

    def __init__(self, choices: tuple[int, ...], starts: list[int]) -> None:
        super().__init__()
        self._width = sum(choices)
        starts = starts * len(choices) if len(starts) == 1 else starts
        offsets = [sum(choices[:i]) - start for i, start in enumerate(starts)]
        self.register_buffer("offsets", torch.tensor(offsets, dtype=torch.int64), persistent=False)

    def forward(self, indices: Tensor) -> Tensor:
        hot = torch.zeros(indices.shape[0], self._width, device=indices.device)
        return hot.scatter_(1, indices.reshape(indices.shape[0], -1).long() + self.offsets, 1.0)


class ImageEncoder(nn.Module):
    def __init__(self, leaf: Leaf, settings: ModelSettings) -> None:
        super().__init__()
        height, width = leaf.sides
        self._preprocessing = Preprocessing()
        if _is_pixels(leaf):
            frames = leaf.shape[0] if leaf.channels_first or len(leaf.shape) == 4 else 1
            gains = settings.motion_gain, settings.color_gain, settings.patch_mean_gain
            self._preprocessing = Preprocessing(settings.pixel_mean, settings.pixel_scale, frames, *gains)
        self._shape, self._pixels = (leaf.size // (height * width), height, width), _is_pixels(leaf)
        self._planar = leaf.channels_first
        self._quantized: QuantizedWeights[list[Stage]] | None = None
        layers, activations = make_convnet(*self._shape, settings)
        self.convolutions, self.floats_per_image = nn.ModuleList(layers), sum(activations)
        sizes = (activations[-1], *settings.encoder_conv_mlp_layers)
        self.dense = mlp(sizes[0], sizes[1:], settings)
        self.size = sizes[-1]
        filters = [layer.out_channels for layer in self.convolutions.modules() if isinstance(layer, nn.Conv2d)]
        self.units = (filters[-1], *settings.encoder_conv_mlp_layers)[-1]
        """Without dense layers, the output has each of these at every position."""

    def use_fixed_point(self, frozen: bool) -> None:
        if self._pixels and int16_convnet.is_supported(list(self.convolutions), self._shape, self._planar):
            self._quantized = QuantizedWeights(frozen)

    def forward(self, images: Tensor) -> Tensor:
        chunks = self._convolve_int16(images, self._quantized) if self._quantized else self._convolve_float(images)
        return self.dense(join(chunks, dim=0))

    def _convolve_int16(self, images: Tensor, quantized: QuantizedWeights[list[Stage]]) -> list[Tensor]:
        layers = list(self.convolutions)
        stages = quantized.get(
            [layer.weight for layer in layers if isinstance(layer, nn.Conv2d)],
            lambda: int16_convnet.stages(layers, self._shape, self._planar, self._preprocessing),
        )
        chunks = int16_convnet.flat_pixels(images, self._planar).split(_CPU_CHUNK * torch.get_num_threads())
        return [functools.reduce(lambda x, stage: stage(x), stages, chunk) for chunk in chunks]

    def _convolve_float(self, images: Tensor) -> list[Tensor]:
        first, *rest = self.convolutions
        assert isinstance(first, nn.Conv2d)
        outputs = []
        # On a CPU, a chunk's activations stay in cache from one layer to the next.
        chunks = images.split(_CPU_CHUNK) if images.is_cpu and not torch.compiler.is_exporting() else (images,)
        for x in convolve_pixels(chunks, first, self._preprocessing):
            for layer in rest:
                x = layer(x)
            outputs.append(x.permute(0, 2, 3, 1).flatten(1))
        return outputs


class Encoder(nn.Module):
    def __init__(self, spaces: Spaces, settings: ModelSettings) -> None:
        super().__init__()
        images = [ImageEncoder(leaf, settings) for leaf in spaces.obs_leaves if leaf.is_image]
        self.images = nn.ModuleList(images)
        self.sizes = [encoder.size for encoder in images]
        grids = [GridEncoder(grid, settings) for leaf in spaces.obs_leaves if (grid := settings.grid_of(leaf))]
        self.grids = nn.ModuleList(grids)
        flat = [leaf for leaf in spaces.obs_leaves if not (leaf.is_image or settings.grid_of(leaf))]
        if inputs := sum(grid.size for grid in grids) + sum(sum(leaf.choices) or leaf.size for leaf in flat):
            self.vector = mlp(inputs, settings.encoder_mlp_layers, settings)
            self.sizes.append((inputs, *settings.encoder_mlp_layers)[-1])

    def forward(self, images: list[Tensor], vector: Tensor | None) -> Tensor:
        encoded = [encode(x) for encode, x in zip((*self.images, *self.grids), images, strict=True)]
        features, flat = encoded[: len(self.images)], encoded[len(self.images) :] + ([] if vector is None else [vector])
        return join([*features, self.vector(join(flat))] if flat else features)

    def largest_by_unit(self, x: Tensor) -> Tensor:
        """From a number for each output to one for each unit. A filter is one unit, wherever it is applied."""
        parts = list(x.split(self.sizes))
        for i, encoder in enumerate(self.images):
            assert isinstance(encoder, ImageEncoder)
            parts[i] = parts[i].view(-1, encoder.units).amax(0)
        return join(parts)


def join(tensors: list[Tensor], dim: int = -1) -> Tensor:
    """`torch.cat`, without the copy when there is only one tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _as_channels(x: Tensor, leaf: Leaf) -> Tensor:
    """[N, ...] images as [N, C, H, W]. The frames of a stack become further channels."""
    if leaf.channels_first:
        return x.reshape(x.shape[0], -1, *leaf.sides)
    return (x.movedim(1, 3) if x.dim() == 5 else x).reshape(x.shape[0], *leaf.sides, -1).permute(0, 3, 1, 2)


def _is_pixels(leaf: Leaf) -> bool:
    return leaf.is_image and leaf.dtype == "uint8"
