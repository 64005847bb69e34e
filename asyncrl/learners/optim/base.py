"""The optimisers' base class: flat buffers, gradient clipping, weight decay and saved state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.config.settings import LearningSettings
from asyncrl.graphs.step import Capture, StaticStep
from asyncrl.graphs.tape import Tensors

MIN_SQUARE = 1e-30  # keeps the statistic of an idle weight from decaying into denormals, which are very slow


class Optimizer(ABC):
    """Makes the model's parameters and gradients views of two flat tensors, so a step is a few large operations.

    torch's optimiser classes would import its compiler, which takes seconds and 100 MB.
    """

    MOMENTS: tuple[str, ...]
    ELEMENTWISE = True
    """If not, a step mixes the statistics of many weights, in sums whose rounding depends on the machine."""

    def __init__(self, model: nn.Module, settings: LearningSettings, capture: Capture | None = None) -> None:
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
        self.stepped = self.weights
        """The weights that a step changes. They may be replaced, before the first step, by those of another model."""
        self._learning_rate = torch.zeros((), device=device)
        self._static_step = StaticStep(self._step, device, capture or Capture())

    def step(self, learning_rate: float | Tensor) -> Tensor:
        """Clip, apply and clear the gradient, and return its norm. If that is not finite, nothing else changes."""
        self._learning_rate.fill_(learning_rate)
        return self._static_step(self._begin_step(), {})["norm"].clone()

    def set_hyperparameters(self, settings: LearningSettings) -> None:
        self.settings = settings
        self._static_step.forget()

    def _begin_step(self) -> Hashable:
        """Do the work that only some steps have. The result is the `variant` that `_apply` gets."""
        return None

    def _step(self, variant: Hashable, inputs: Tensors) -> Tensors:
        norm = self.gradient.dot(self.gradient).sqrt()
        if max_norm := self.settings.max_grad_norm:
            self.gradient.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        finite = norm < math.inf
        if decay := self.settings.weight_decay:
            self.stepped.mul_(1 - decay * self._learning_rate * finite.float())
        self._apply(self.stepped, self._learning_rate, finite, variant)
        self.gradient.zero_()
        return {"norm": norm}

    @abstractmethod
    def _apply(self, weights: Tensor, learning_rate: Tensor, finite: Tensor, variant: Hashable) -> None:
        """This must be static, as `StaticStep` defines it."""

    def state_dict(self) -> dict[str, Any]:
        """Moments by parameter name, so that a checkpoint does not depend on the flat layout."""
        return {key: self._views(x) if key in self.MOMENTS else x for key, x in self.statistics.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, statistic in self.state_dict().items():
            if key in self.MOMENTS:
                for name, view in statistic.items():
                    view.copy_(state[key][name])
            else:
                statistic.copy_(state[key])

    def _finite_gradient(self, finite: Tensor) -> Tensor:
        return self.gradient.nan_to_num_(0, 0, 0).mul_(finite)

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        views, offset = {}, flat.storage_offset()
        for name, parameter in self._parameters.items():
            views[name] = flat.as_strided(parameter.shape, parameter.stride(), offset)
            offset += parameter.numel()
        return views


def bias_correction(decay: float, steps: Tensor) -> Tensor:
    """1 - decay ** steps."""
    return -torch.expm1(steps * math.log(max(decay, 1e-30)))
