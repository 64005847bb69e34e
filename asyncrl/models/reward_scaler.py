"""Reward normalisation: a shift and a scale that bring an env's rewards near 1 in magnitude."""

import torch
from torch import Tensor, nn

from asyncrl.ops.statistics import AllReduce

_UNSEEN = -3e38
_OUTLIER_CAP = 20.0  # cap on a reward, in typical rewards, so that one outlier cannot scale the rest to nothing
_MAX_HORIZON = 1e4
_RELATIVE_TOLERANCE = 1e-12


class RewardScaler(nn.Module):
    """A normalised value `v` is `shift + scale * v` in the env's units. Neither changes the optimal policy.

    Every return lies between the minimum and maximum of r at a terminal step and r / (1 - gamma) at any other.
    `shift` is the point of that range nearest to 0. `scale` is the number nearest to 1 that lies between the peak
    reward and its geometric mean with a typical reward: with a smaller scale, the values of small costs take many
    updates to accumulate. With a `support`, `scale` is large enough that every possible value is within +/- `support`.
    """

    extremes: Tensor
    """[terminal or not, r or -r]: the largest so far."""
    sizes: Tensor
    """The count of nonzero rewards, and the sum of their magnitudes."""
    shift: Tensor
    scale: Tensor
    horizons: Tensor
    signs: Tensor

    def __init__(self, enabled: bool, gamma: float, support: float | None = None) -> None:
        super().__init__()
        self.enabled, self._support = enabled, support
        if not enabled:
            return
        buffers = {"extremes": [[_UNSEEN] * 2] * 2, "sizes": [0.0, 0.0], "shift": 0.0, "scale": 1.0}
        for name, value in buffers.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))
        constants = {"horizons": [[1.0], [1 / max(1 - gamma, 1 / _MAX_HORIZON)]], "signs": [1.0, -1.0]}
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64), persistent=False)

    def forward(self, reward: Tensor, discount: Tensor) -> Tensor:
        """The normalised reward, in float32. `discount` is the factor on the next state's value."""
        if not self.enabled:
            return reward.float()
        return ((reward - self.shift.to(reward) * (1 - discount)) / self.scale.to(reward)).float()

    def ongoing(self, reward: Tensor) -> Tensor:
        """The normalised reward of single steps that did not end their episodes."""
        return self(reward, 1 - 1 / self.horizons[1, 0]) if self.enabled else reward.float()

    def denormalize(self, values: Tensor) -> Tensor:
        """Convert normalised values to the units of the reward."""
        return self.shift.to(values.dtype) + self.scale.to(values.dtype) * values if self.enabled else values

    def reset(self) -> None:
        """Clear the statistics. `shift` and `scale` keep their values until new rewards arrive."""
        if self.enabled:
            self.extremes.fill_(_UNSEEN)
            self.sizes.zero_()

    @torch.no_grad()
    def update(self, reward: Tensor, terminated: Tensor, valid: Tensor, all_reduce: AllReduce) -> None:
        """Update the statistics from the valid timesteps. All arguments are [T, B]."""
        reward, valid = reward.flatten().to(self.scale.dtype), valid.flatten()
        masks = torch.stack((valid & terminated.flatten(), valid & ~terminated.flatten()))
        signed = torch.where(masks.unsqueeze(1), self.signs.unsqueeze(-1) * reward, _UNSEEN)
        self.extremes.copy_(all_reduce(torch.cat((signed, self.extremes.unsqueeze(-1)), -1).amax(-1), largest=True))
        magnitude = torch.where(valid, reward.abs(), 0)
        self.sizes.add_(all_reduce(torch.stack((magnitude.sign().sum(), magnitude.sum()))))
        typical = self.sizes[1] / self.sizes[0].clamp(min=1)

        highest, negated_lowest = (self.extremes * self.horizons).amax(0)
        varies = highest + negated_lowest > _RELATIVE_TOLERANCE * highest.abs()
        shift = torch.where(varies, torch.minimum(highest, (-negated_lowest).clamp(min=0)), 0)
        shifted = self.extremes - self.signs * shift / self.horizons
        largest = shifted.amax()
        typical_capped, peak = torch.minimum(typical, largest), torch.minimum(_OUTLIER_CAP * typical, largest)
        scale = torch.minimum(peak, (typical_capped * peak).sqrt().clamp(min=1))
        if self._support:
            scale = torch.maximum(scale, (shifted * self.horizons).amax() / self._support)
        self.shift.copy_(torch.where(typical > 0, shift, self.shift))
        self.scale.copy_(torch.where(typical > 0, scale, self.scale))
