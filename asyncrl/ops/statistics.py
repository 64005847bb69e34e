"""Statistics over the valid timesteps of a batch.

Each function takes `all_reduce`, which sums a tensor over all the learners that train one policy together.
"""

from typing import Protocol

import torch
from torch import Tensor


class AllReduce(Protocol):
    def __call__(self, x: Tensor, /, largest: bool = False) -> Tensor:
        """The sum, or with `largest` the elementwise maximum."""


def masked_moments(x: Tensor, valid: Tensor, all_reduce: AllReduce) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of x [T, B, ...] over the timesteps where valid [T, B] is true."""
    valid = valid.reshape(*valid.shape, *[1] * (x.dim() - 2))
    count = all_reduce(valid.sum())
    divisor = count.clamp(min=1)
    mean = all_reduce(torch.where(valid, x, 0).sum((0, 1))) / divisor
    variance = all_reduce(torch.where(valid, x - mean, 0).square().sum((0, 1))) / divisor
    return count, mean, variance


def standardize(x: Tensor, valid: Tensor, all_reduce: AllReduce) -> Tensor:
    """x with mean 0 and variance 1 over the valid timesteps. Equal values all become 0."""
    _, mean, variance = masked_moments(x, valid, all_reduce)
    return (x - mean) / (variance.sqrt() + 1e-6)


def explained_variance(values: Tensor, targets: Tensor, valid: Tensor, all_reduce: AllReduce) -> Tensor:
    """1 if the values predict the targets exactly, and 0 if they do no better than a constant."""
    _, _, variances = masked_moments(torch.stack((targets - values, targets), -1), valid, all_reduce)
    return 1 - variances[0] / variances[1].clamp(min=torch.finfo(variances.dtype).tiny)
