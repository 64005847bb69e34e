"""Stretching uint8 images that use only a narrow range, such as 0 and 1, over 0 to 255."""

import torch
from torch import Tensor, nn

from asyncrl.graphs.foreign import is_recording
from asyncrl.ops.statistics import AllReduce


class PixelRange(nn.Module):
    """Multiplies by the largest integer gain that fits every pixel so far, so the result is still uint8.

    Images that span half of the range or more pass unchanged. The Box's bounds serve until the first `update`.
    """

    extremes: Tensor
    """The largest pixel so far, and the largest negated one."""
    low: Tensor
    high: Tensor
    gain: Tensor

    def __init__(self, low: int, high: int) -> None:
        super().__init__()
        self.register_buffer("extremes", torch.tensor([0, -255], dtype=torch.int32))
        for name in ("low", "high", "gain"):
            self.register_buffer(name, torch.zeros((), dtype=torch.uint8))
        self._fit(torch.tensor(low), torch.tensor(high))

    def forward(self, pixels: Tensor) -> Tensor:
        if _may_branch(pixels) and self.gain == 1:
            return pixels
        return (pixels.clamp(self.low, self.high) - self.low) * self.gain

    @torch.no_grad()
    def update(self, pixels: Tensor, valid: Tensor, all_reduce: AllReduce) -> None:
        """Widen the range to cover the valid timesteps of pixels [T, B, ...]."""
        if _may_branch(pixels) and self.extremes.sum() > 255 // 2:  # the range can only grow
            return
        pixels = pixels.flatten(2)
        per_image = torch.stack((pixels.amax(-1).int(), -pixels.amin(-1).int()), -1)
        seen = torch.cat(
            (torch.where(valid.unsqueeze(-1), per_image, self.extremes).flatten(0, 1), self.extremes[None])
        )
        self.extremes.copy_(all_reduce(seen.amax(0), largest=True))
        self._fit(-self.extremes[1], self.extremes[0])

    def _fit(self, low: Tensor, high: Tensor) -> None:
        gain = torch.where(high > low, 255 // (high - low).clamp(min=1), 1)
        self.low.copy_(torch.where(gain > 1, low, 0))
        self.high.copy_(torch.where(gain > 1, high, 255))
        self.gain.copy_(gain)


def _may_branch(pixels: Tensor) -> bool:
    """Whether reading a value is free, and no graph would keep the branch."""
    return pixels.is_cpu and not (torch.compiler.is_exporting() or is_recording())
