"""Units in which an env's rewards are near 1 in size, whatever their own units and offset."""

import torch
from torch import Tensor, nn

from asyncrl.ops.statistics import AllReduce

_UNSEEN = -3e38
_OUTLIER = 20.0  # a reward counts for at most this many usual ones, or one freak would shrink the rest to nothing
_LONGEST_HORIZON = 1e4
_ROUNDING = 1e-12


class RewardScaler(nn.Module):
    """A value `v` in these units is worth `shift + scale * v`. Neither changes which policy is best.

    Every return lies between the least and the greatest of r at a terminal step and r / (1 - gamma) at any other.
    `shift` is the point of that range nearest to 0. `scale` is the number nearest to 1 that lies between the size of
    a prize and its geometric mean with that of a usual reward: in smaller units, the values of small costs take many
    updates to add up. With a `support`, it is large enough that every possible value is within that of 0.
    """

    extremes: Tensor
    """[terminal or not, r or -r]: the largest so far."""
    sizes: Tensor
    """The count of rewards that are not 0, and the sum of their sizes."""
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
        constants = {"horizons": [[1.0], [1 / max(1 - gamma, 1 / _LONGEST_HORIZON)]], "signs": [1.0, -1.0]}
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64), persistent=False)

    def forward(self, reward: Tensor, discount: Tensor) -> Tensor:
        """The reward in these units, in float32, of steps after which the next value counts for `discount`."""
        if not self.enabled:
            return reward.float()
        return ((reward - self.shift.to(reward) * (1 - discount)) / self.scale.to(reward)).float()

    def ongoing(self, reward: Tensor) -> Tensor:
        """The same for single steps that did not end their episodes."""
        return self(reward, 1 - 1 / self.horizons[1, 0]) if self.enabled else reward.float()

    def denormalize(self, values: Tensor) -> Tensor:
        """Values in the units of the reward."""
        return self.shift.to(values.dtype) + self.scale.to(values.dtype) * values if self.enabled else values

    def reset(self) -> None:
        """Forget the rewards so far. The units stay until the next ones come."""
        if self.enabled:
            self.extremes.fill_(_UNSEEN)
            self.sizes.zero_()

    @torch.no_grad()
    def update(self, reward: Tensor, terminated: Tensor, valid: Tensor, total: AllReduce) -> None:
        """Take in the valid rows of [T, B] steps."""
        reward, valid = reward.flatten().to(self.scale.dtype), valid.flatten()
        kinds = torch.stack((valid & terminated.flatten(), valid & ~terminated.flatten()))
        signed = torch.where(kinds.unsqueeze(1), self.signs.unsqueeze(-1) * reward, _UNSEEN)
        self.extremes.copy_(total(torch.cat((signed, self.extremes.unsqueeze(-1)), -1).amax(-1), largest=True))
        size = torch.where(valid, reward.abs(), 0)
        self.sizes.add_(total(torch.stack((size.sign().sum(), size.sum()))))
        typical = self.sizes[1] / self.sizes[0].clamp(min=1)

        highest, negated_lowest = (self.extremes * self.horizons).amax(0)
        varies = highest + negated_lowest > _ROUNDING * highest.abs()
        shift = torch.where(varies, torch.minimum(highest, (-negated_lowest).clamp(min=0)), 0)
        shifted = self.extremes - self.signs * shift / self.horizons
        largest = shifted.amax()
        usual, prize = torch.minimum(typical, largest), torch.minimum(_OUTLIER * typical, largest)
        scale = torch.minimum(prize, (usual * prize).sqrt().clamp(min=1))
        if self._support:
            scale = torch.maximum(scale, (shifted * self.horizons).amax() / self._support)
        self.shift.copy_(torch.where(typical > 0, shift, self.shift))
        self.scale.copy_(torch.where(typical > 0, scale, self.scale))
