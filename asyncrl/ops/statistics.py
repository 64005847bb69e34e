"""Statistics over the valid rows of a batch.

Each function takes `total`, which sums a tensor over all the learners that train one policy together.
"""

from typing import Protocol

import torch
from torch import Tensor


class AllReduce(Protocol):
    def __call__(self, x: Tensor, /, largest: bool = False) -> Tensor:
        """The sum, or with `largest` the elementwise maximum."""


def masked_moments(x: Tensor, valid: Tensor, total: AllReduce) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of x [T, B, ...] over the rows where valid [T, B] is true."""
    valid = valid.reshape(*valid.shape, *[1] * (x.dim() - 2))
    count = total(valid.sum())
    divisor = count.clamp(min=1)
    mean = total(torch.where(valid, x, 0).sum((0, 1))) / divisor
    variance = total(torch.where(valid, x - mean, 0).square().sum((0, 1))) / divisor
    return count, mean, variance


def standardize(x: Tensor, valid: Tensor, total: AllReduce) -> Tensor:
    """x with mean 0 and variance 1 over the valid rows. Equal values all become 0."""
    _, mean, variance = masked_moments(x, valid, total)
    return (x - mean) / (variance.sqrt() + 1e-6)


def explained_variance(values: Tensor, targets: Tensor, valid: Tensor, total: AllReduce) -> Tensor:
    """1 if the values predict the targets exactly, and 0 if they do no better than a constant."""
    _, _, variances = masked_moments(torch.stack((targets - values, targets), -1), valid, total)
    return 1 - variances[0] / variances[1].clamp(min=torch.finfo(variances.dtype).tiny)
