"""Random network distillation (Burda et al. 2019): a reward for observations that are unlike those seen so far."""

import torch
from torch import Tensor, nn

from asyncrl.extensions.base import Extension
from asyncrl.extensions.batch import ExtensionBatch

_OUTPUTS, _HIDDEN, _DECAY, _MAX_DEVIATIONS = 64, 256, 0.99, 10.0


class Rnd(Extension):
    """A predictor learns to imitate a fixed random network, and does so worst on rare observations.

    The reward is its error, standardised. With a mean of 0 it gives no reason to prolong an episode or to end one.
    """

    capturable = True
    moments: Tensor

    def setup(self) -> None:
        target, predictor = self.new_encoder(), self.new_encoder()
        if list(target.parameters()):
            head: nn.Module = nn.Linear(target.size, _OUTPUTS)
        else:  # a linear target would be as easy to predict on new observations as on old ones
            head = nn.Sequential(nn.Linear(target.size, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _OUTPUTS))
        self.target = nn.Sequential(target, head).requires_grad_(False)
        self.predictor = nn.Sequential(
            predictor, nn.Linear(predictor.size, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _OUTPUTS)
        )
        self.register_buffer("moments", torch.zeros(3))  # moving sums of 1, the error and its square

    def error(self, batch: ExtensionBatch) -> Tensor:
        return (self.predictor(batch) - self.target(batch)).square().sum(-1)

    def loss(self, batch: ExtensionBatch) -> dict[str, Tensor]:
        error = self.error(batch)
        distance = error.detach().sqrt()
        latest = torch.stack([batch.mean(x) for x in (torch.ones_like(distance), distance, distance.square())])
        self.moments.copy_(torch.where(latest.isfinite().all(), self.moments.lerp(latest, 1 - _DECAY), self.moments))
        return {"loss": error}

    def reward(self, batch: ExtensionBatch) -> Tensor:
        weight, mean, square = self.moments / self.moments[0].clamp(min=1e-6)
        std = (square - mean.square()).clamp(min=1e-12).sqrt()
        novelty = ((self.error(batch)[1:].sqrt() - mean) / std).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        # After a termination, the next observation belongs to another episode.
        return self.config.intrinsic_reward_coeff * weight * novelty * ~batch["first"][1:]
