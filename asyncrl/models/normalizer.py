"""Standardising by running statistics."""

import torch
from torch import Tensor, nn

from asyncrl.ops.statistics import AllReduce, masked_moments

_LIMIT = 5.0
_ROUNDING = 1e-14  # a spread below this share of the mean is float64's rounding
_LEAST_STD = 1e-30  # its inverse is finite in float32


class Normalizer(nn.Module):
    """Standardises each element by its all-time mean and variance. They change only in `update`.

    No constant is added to the variance, so the result does not depend on the input's units. An element that has never
    varied gives 0. The statistics are buffers, so they travel with the weights to the actors and into checkpoints.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    inverse_std: Tensor

    def __init__(self, shape: tuple[int, ...], enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        if enabled:
            self.register_buffer("count", torch.zeros((), dtype=torch.float64))
            self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
            self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
            self.register_buffer("inverse_std", torch.ones(shape, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        """In float32. The mean is subtracted in x's own precision."""
        return self.scale_down(x - self.mean.to(x.dtype)).clamp(-_LIMIT, _LIMIT) if self.enabled else x.float()

    def scale_down(self, x: Tensor) -> Tensor:
        """A difference of two values, in standardised units and in float32."""
        return (x * self.inverse_std.to(x.dtype) if self.enabled else x).float()

    def denormalize(self, x: Tensor) -> Tensor:
        """In x's own precision."""
        return torch.addcmul(self.mean.to(x.dtype), x, self.variance.sqrt().to(x.dtype)) if self.enabled else x

    def reset(self) -> None:
        if self.enabled:
            for statistic, value in ((self.count, 0), (self.mean, 0), (self.variance, 1), (self.inverse_std, 1)):
                statistic.fill_(value)

    @torch.no_grad()
    def update(self, x: Tensor, valid: Tensor, total: AllReduce) -> None:
        """Take in the valid rows of x [T, B, ...] (Chan et al. 1979). A batch with NaN or infinity changes nothing."""
        if not self.enabled:
            return
        count, mean, variance = masked_moments(x.to(self.mean.dtype), valid, total)
        share = count / (self.count + count).clamp(min=1)
        shift = mean - self.mean
        variance = torch.lerp(self.variance, variance, share) + shift.square() * share * (1 - share)
        finite = variance.isfinite().all()
        self.mean.copy_(torch.where(finite, self.mean + shift * share, self.mean))
        self.variance.copy_(torch.where(finite, variance, self.variance))
        self.count.add_(count * finite)
        std = self.variance.sqrt()
        self.inverse_std.copy_(torch.where(std > (_ROUNDING * self.mean.abs()).clamp(min=_LEAST_STD), 1 / std, 0))
