"""Standardising by running statistics."""

import torch
from torch import Tensor, nn

from asyncrl.ops.statistics import AllReduce, masked_moments

_CLIP = 5.0
_MIN_RELATIVE_STD = 1e-14  # a std below this fraction of the mean is float64 rounding error
_MIN_STD = 1e-30  # its inverse is finite in float32


class Normalizer(nn.Module):
    """Standardises each element by its running mean and variance, which change only in `update`.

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
        """Standardise x and return float32. The mean is subtracted in x's dtype."""
        return self.scale_down(x - self.mean.to(x.dtype)).clamp(-_CLIP, _CLIP) if self.enabled else x.float()

    def scale_down(self, x: Tensor) -> Tensor:
        """Divide by the std without centring, as suits a difference of two values. Returns float32."""
        return (x * self.inverse_std.to(x.dtype) if self.enabled else x).float()

    def denormalize(self, x: Tensor) -> Tensor:
        """Undo the standardisation, in x's dtype."""
        return torch.addcmul(self.mean.to(x.dtype), x, self.variance.sqrt().to(x.dtype)) if self.enabled else x

    def reset(self) -> None:
        if self.enabled:
            for statistic, value in ((self.count, 0), (self.mean, 0), (self.variance, 1), (self.inverse_std, 1)):
                statistic.fill_(value)

    @torch.no_grad()
    def update(self, x: Tensor, valid: Tensor, all_reduce: AllReduce) -> None:
        """Merge in the valid timesteps of x [T, B, ...] (Chan et al. 1979). A batch with NaN or infinity is ignored."""
        if not self.enabled:
            return
        count, mean, variance = masked_moments(x.to(self.mean.dtype), valid, all_reduce)
        weight = count / (self.count + count).clamp(min=1)
        delta = mean - self.mean
        variance = torch.lerp(self.variance, variance, weight) + delta.square() * weight * (1 - weight)
        mean, finite = self.mean + delta * weight, variance.isfinite().all()
        variance = torch.where(variance.sqrt() > (_MIN_RELATIVE_STD * mean.abs()).clamp(min=_MIN_STD), variance, 0)
        self.mean.copy_(torch.where(finite, mean, self.mean))
        self.variance.copy_(torch.where(finite, variance, self.variance))
        self.count.add_(count * finite)
        self.inverse_std.copy_(torch.where(self.variance > 0, 1 / self.variance.sqrt(), 0))
