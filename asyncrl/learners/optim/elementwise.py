"""Optimisers that scale each weight by its own statistics."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.optim.adam import adam

from asyncrl.learners.optim.base import MIN_SQUARE, Optimizer, bias_correction


class Adam(Optimizer):
    MOMENTS = ("first", "second")

    def _apply(self, weights: Tensor, learning_rate: Tensor, finite: Tensor, variant: Hashable) -> None:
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
    """Rectified Adam, which uses plain momentum until the second moment is reliable (Liu et al. 2020)."""

    MOMENTS = ("first", "second")

    def _apply(self, weights: Tensor, learning_rate: Tensor, finite: Tensor, variant: Hashable) -> None:
        s, first, second = self.settings, self.statistics["first"], self.statistics["second"]
        gradient, enabled = self._finite_gradient(finite), finite.float()
        first.lerp_(gradient, (1 - s.adam_beta1) * enabled)
        second.lerp_(gradient.square_().clamp_(min=MIN_SQUARE), (1 - s.adam_beta2) * enabled)
        steps = self.statistics["steps"].add_(enabled).clamp(min=1)
        correction = bias_correction(s.adam_beta2, steps)
        rho_inf = 2 / (1 - s.adam_beta2) - 1
        rho = rho_inf - 2 * steps * (1 - correction) / correction
        rectified = ((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho) * correction).sqrt()
        scale = torch.where(rho > 5, rectified / second.sqrt().add_(s.adam_eps), 1)
        weights.addcmul_(first, scale.mul_(-learning_rate * enabled / bias_correction(s.adam_beta1, steps)))


class RmsProp(Optimizer):
    """RMSProp with epsilon inside the square root (Mnih et al. 2016). torch's has it outside."""

    MOMENTS: tuple[str, ...] = ("second",)

    def _apply(self, weights: Tensor, learning_rate: Tensor, finite: Tensor, variant: Hashable) -> None:
        s, second = self.settings, self.statistics["second"]
        gradient, weight = self._finite_gradient(finite), (1 - s.rmsprop_decay) * finite.float()
        scratch = gradient.square().clamp_(min=MIN_SQUARE)
        variance = second.lerp_(scratch, weight)
        if "first" in self.MOMENTS:
            first = self.statistics["first"].lerp_(gradient, weight)
            variance = torch.addcmul(second, first, first, value=-1, out=scratch).clamp_(min=0)
        weights.addcmul_(gradient, torch.add(variance, s.rmsprop_eps, out=scratch).rsqrt_().mul_(-learning_rate))
        self.statistics["steps"].add_(finite)


class CenteredRmsProp(RmsProp):
    """RMSProp that divides by the gradient's standard deviation (Graves 2013)."""

    MOMENTS = ("first", "second")
