"""Per-step losses of the actor-critic family. Arguments and results all have one shape."""

import math

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0  # keeps exp() finite, also on timesteps that are masked out afterwards


def impact_ratio(log_prob: Tensor, target_log_prob: Tensor, behaviour_log_prob: Tensor) -> Tensor:
    """pi / max(pi_target, mu / 2) (Luo et al. 2020). Only `log_prob` gets a gradient."""
    reference = torch.maximum(target_log_prob, behaviour_log_prob - math.log(2)).detach()
    return (log_prob - reference).clamp(max=_MAX_LOG_RATIO).exp()


def probability_ratio(log_prob: Tensor, behaviour_log_prob: Tensor) -> Tensor:
    """pi / mu. Only `log_prob` gets a gradient."""
    return (log_prob - behaviour_log_prob.detach()).clamp(max=_MAX_LOG_RATIO).exp()


def policy_gradient(log_prob: Tensor, advantages: Tensor) -> Tensor:
    """The loss whose gradient is the policy gradient. `advantages` get no gradient."""
    return -log_prob * advantages.detach()


def clipped_terms(ratio: Tensor, advantages: Tensor, low: float, high: float) -> dict[str, Tensor]:
    """PPO's loss (Schulman et al. 2017), and 1 where the ratio is out of range. `advantages` get no gradient."""
    advantages, clipped = advantages.detach(), ratio.clamp(low, high)
    loss = -torch.minimum(ratio * advantages, clipped * advantages)
    return {"policy_loss": loss, "clip_fraction": (clipped != ratio).float()}


def value_loss(values: Tensor, targets: Tensor, old_values: Tensor, clip: float) -> Tensor:
    """The squared error. With `clip` above 0, PPO's clipped form: the larger of the clipped and unclipped errors."""
    targets, old_values = targets.detach(), old_values.detach()
    loss = (values - targets).square()
    if clip == 0:
        return loss
    return torch.maximum(loss, (old_values + (values - old_values).clamp(-clip, clip) - targets).square())


def adapt_kl_weight(weight: Tensor, kl: Tensor, target: float) -> Tensor:
    """Multiply the KL penalty by 1.5 if the KL is over twice its target, and by 0.5 if it is under half.

    The weight is clamped so that it can recover after a long time on one side of the target.
    """
    factor = torch.where(kl > 2 * target, 1.5, torch.where(kl < target / 2, 0.5, 1.0))
    return (weight * factor).clamp(1e-6, 1e6)
