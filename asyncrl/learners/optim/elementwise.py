"""Optimisers that scale each weight by its own statistics."""

import math

import torch
from torch import Tensor
from torch.optim.adam import adam

from asyncrl.learners.optim.base import LEAST_SQUARE, Optimizer


class Adam(Optimizer):
    MOMENTS = ("first", "second")

    def _apply(self, weights: Tensor, learning_rate: float, finite: Tensor) -> None:
        s = self.settings
        adam(
            [weights],
            [self.gradient],
            [self.statistics["first"]],
            [self.statistics["second"]],
            [],
            [self.statistics["steps"]],
            fused=True,
            found_inf=(~finite).float(),
            amsgrad=False,
            beta1=s.adam_beta1,
            beta2=s.adam_beta2,
            lr=learning_rate,
            weight_decay=0.0,
            eps=s.adam_eps,
            maximize=False,
        )


class RAdam(Optimizer):
    """Adam that is plain momentum until its second moment can be trusted (Liu et al. 2020)."""

    MOMENTS = ("first", "second")

    def _apply(self, weights: Tensor, learning_rate: float, finite: Tensor) -> None:
        s, first, second = self.settings, self.statistics["first"], self.statistics["second"]
        gradient, on = self._finite_gradient(finite), finite.float()
        first.lerp_(gradient, (1 - s.adam_beta1) * on)
        second.lerp_(gradient.square_().clamp_(min=LEAST_SQUARE), (1 - s.adam_beta2) * on)
        steps = self.statistics["steps"].add_(on).clamp(min=1)
        trust = -torch.expm1(steps * math.log(max(s.adam_beta2, 1e-30)))
        most = 2 / (1 - s.adam_beta2) - 1
        rho = most - 2 * steps * (1 - trust) / trust
        rectified = ((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho) * trust).sqrt()
        scale = torch.where(rho > 5, rectified / second.sqrt().add_(s.adam_eps), 1)
        weights.addcmul_(first, scale.mul_(on / (1 - s.adam_beta1**steps)), value=-learning_rate)


class RmsProp(Optimizer):
    """With epsilon inside the square root (Mnih et al. 2016). torch's has it outside."""

    MOMENTS: tuple[str, ...] = ("second",)

    def _apply(self, weights: Tensor, learning_rate: float, finite: Tensor) -> None:
        s, second = self.settings, self.statistics["second"]
        gradient, share = self._finite_gradient(finite), (1 - s.rmsprop_decay) * finite.float()
        scratch = gradient.square().clamp_(min=LEAST_SQUARE)
        spread = second.lerp_(scratch, share)
        if "first" in self.MOMENTS:
            first = self.statistics["first"].lerp_(gradient, share)
            spread = torch.addcmul(second, first, first, value=-1, out=scratch).clamp_(min=0)
        weights.addcmul_(gradient, torch.add(spread, s.rmsprop_eps, out=scratch).rsqrt_(), value=-learning_rate)
        self.statistics["steps"].add_(finite)


class CenteredRmsProp(RmsProp):
    """It divides by the gradient's standard deviation (Graves 2013)."""

    MOMENTS = ("first", "second")
