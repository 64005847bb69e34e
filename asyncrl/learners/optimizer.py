"""Optimisers over one flat buffer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from asyncrl.config.settings import LearningSettings

_LEAST_SQUARE = 1e-30  # keeps the statistic of an idle weight from decaying into denormals, which are very slow


class Optimizer(ABC):
    """Makes the model's parameters and gradients views of two flat tensors, so a step is a few large operations.

    torch's optimiser classes would import its compiler, which takes seconds and 100 MB.
    """

    MOMENTS: tuple[str, ...]

    def __init__(self, model: nn.Module, settings: LearningSettings) -> None:
        self.settings = settings
        self._parameters = dict(model.named_parameters())
        device = next(model.parameters()).device
        size = sum(p.numel() for p in self._parameters.values())
        self.weights, self.gradient = torch.zeros(size, device=device), torch.zeros(size, device=device)
        self.statistics = {name: torch.zeros(size, device=device) for name in self.MOMENTS}
        self.statistics["steps"] = torch.zeros((), device=device)
        weights, gradients = self._views(self.weights), self._views(self.gradient)
        for name, parameter in self._parameters.items():
            parameter.data = weights[name].copy_(parameter.data)
            parameter.grad = gradients[name]

    def step(self, learning_rate: float, weights: Tensor | None = None) -> Tensor:
        """Clip, apply and clear the gradient, and return its norm. If that is not finite, nothing else changes.

        It is applied to `weights`, if given, in place of the model's own.
        """
        norm = self.gradient.dot(self.gradient).sqrt()
        if most := self.settings.max_grad_norm:
            self.gradient.mul_((most / (norm + 1e-6)).clamp(max=1))
        self._apply(self.weights if weights is None else weights, learning_rate, norm.isfinite())
        self.gradient.zero_()
        return norm

    @abstractmethod
    def _apply(self, weights: Tensor, learning_rate: float, finite: Tensor) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """Moments by parameter name, so that a checkpoint does not depend on the flat layout."""
        return {"steps": self.statistics["steps"], **{key: self._views(self.statistics[key]) for key in self.MOMENTS}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.statistics["steps"].copy_(state["steps"])
        for key in self.MOMENTS:
            for name, view in self._views(self.statistics[key]).items():
                view.copy_(state[key][name])

    def _finite_gradient(self, finite: Tensor) -> Tensor:
        return self.gradient.nan_to_num_(0, 0, 0).mul_(finite)

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        views, offset = {}, flat.storage_offset()
        for name, parameter in self._parameters.items():
            views[name] = flat.as_strided(parameter.shape, parameter.stride(), offset)
            offset += parameter.numel()
        return views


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
        second.lerp_(gradient.square_().clamp_(min=_LEAST_SQUARE), (1 - s.adam_beta2) * on)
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
        scratch = gradient.square().clamp_(min=_LEAST_SQUARE)
        spread = second.lerp_(scratch, share)
        if "first" in self.MOMENTS:
            first = self.statistics["first"].lerp_(gradient, share)
            spread = torch.addcmul(second, first, first, value=-1, out=scratch).clamp_(min=0)
        weights.addcmul_(gradient, torch.add(spread, s.rmsprop_eps, out=scratch).rsqrt_(), value=-learning_rate)
        self.statistics["steps"].add_(finite)


class CenteredRmsProp(RmsProp):
    """It divides by the gradient's standard deviation (Graves 2013)."""

    MOMENTS = ("first", "second")


_OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adam": Adam,
    "radam": RAdam,
    "rmsprop": RmsProp,
    "centered_rmsprop": CenteredRmsProp,
}


def make_optimizer(model: nn.Module, settings: LearningSettings) -> Optimizer:
    return _OPTIMIZERS[settings.optimizer](model, settings)
