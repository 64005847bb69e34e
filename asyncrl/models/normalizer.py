"""Standardising by running statistics."""

import torch
from torch import Tensor, nn

from asyncrl.ops.statistics import Total, masked_moments

_LIMIT = 5.0


class Normalizer(nn.Module):
    """Standardises each element by its all-time mean and variance. They change only in `update`.

    The statistics are buffers, so they travel with the weights to the actors and into checkpoints.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...], enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        if enabled:
            self.register_buffer("count", torch.zeros((), dtype=torch.float64))
            self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
            self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return self.scale_down(x - self.mean.float()).clamp(-_LIMIT, _LIMIT) if self.enabled else x

    def scale_down(self, x: Tensor) -> Tensor:
        """A difference of two values, in standardised units."""
        return x / self._spread() if self.enabled else x

    def undo(self, x: Tensor) -> Tensor:
        return x * self._spread() + self.mean.float() if self.enabled else x

    @torch.no_grad()
    def update(self, x: Tensor, valid: Tensor, total: Total) -> None:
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

    def _spread(self) -> Tensor:
        return (self.variance + 1e-5).sqrt().float()
