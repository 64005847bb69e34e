"""Adam over one flat buffer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from asyncrl.config.settings import LearningSettings


class Adam:
    """Makes the model's parameters and gradients views of two flat tensors, so a step is a few large operations.

    It calls torch's functional Adam. The class would import torch's compiler, which takes seconds and 100 MB.
    """

    def __init__(self, model: nn.Module, settings: LearningSettings) -> None:
        self._settings = settings
        self._parameters = dict(model.named_parameters())
        device = next(model.parameters()).device
        size = sum(p.numel() for p in self._parameters.values())
        self.weights, self.gradient, self._first, self._second = (torch.zeros(size, device=device) for _ in range(4))
        self._steps = torch.zeros((), device=device)
        weights, gradients = self._views(self.weights), self._views(self.gradient)
        for name, parameter in self._parameters.items():
            parameter.data = weights[name].copy_(parameter.data)
            parameter.grad = gradients[name]

    def step(self, learning_rate: float) -> Tensor:
        """Clip, apply and clear the gradient, and return its norm. If that is not finite, nothing else changes."""
        s = self._settings
        norm = self.gradient.dot(self.gradient).sqrt()
        if s.max_grad_norm:
            self.gradient.mul_((s.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        adam(
            [self.weights],
            [self.gradient],
            [self._first],
            [self._second],
            [],
            [self._steps],
            fused=True,
            found_inf=(~norm.isfinite()).float(),
            amsgrad=False,
            beta1=s.adam_beta1,
            beta2=s.adam_beta2,
            lr=learning_rate,
            weight_decay=0.0,
            eps=s.adam_eps,
            maximize=False,
        )
        self.gradient.zero_()
        return norm

    def state_dict(self) -> dict[str, Any]:
        """Moments by parameter name, so that a checkpoint does not depend on the flat layout."""
        return {"steps": self._steps, "first": self._views(self._first), "second": self._views(self._second)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps.copy_(state["steps"])
        for key, flat in (("first", self._first), ("second", self._second)):
            for name, view in self._views(flat).items():
                view.copy_(state[key][name])

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        views, offset = {}, 0
        for name, parameter in self._parameters.items():
            views[name] = flat.as_strided(parameter.shape, parameter.stride(), offset)
            offset += parameter.numel()
        return views
