"""A convolution whose weights are divided by their largest singular value (Miyato et al. 2018)."""

import contextlib

import torch
from torch import Tensor, nn
from torch.nn import functional

_SQUARINGS = 7


def largest_singular_value(matrix: Tensor) -> Tensor:
    """By 128 steps of power iteration on all directions at once, done as 7 squarings.

    The usual form takes one step in each update, and keeps its vector. This one has no state, so the learner, the
    target network and the actors all get the same value from the same weights.
    """
    gram = matrix @ matrix.t()
    projection = gram.detach() / gram.detach().diagonal().sum()
    for _ in range(_SQUARINGS):
        projection = projection @ projection
        projection = projection / projection.diagonal().sum()
    return (projection * gram).sum().sqrt()


class SpectralConv2d(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        device = images.device.type
        in_bf16 = device != "meta" and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if in_bf16 else contextlib.nullcontext():
            norm = largest_singular_value(self.weight.flatten(1).float())
        return functional.conv2d(images, self.weight / norm, self.bias, self.stride, self.padding)
