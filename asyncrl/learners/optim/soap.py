"""SOAP (Vyas et al. 2024): Adam, run for each weight matrix along the principal axes of its recent gradients.

A layer's inputs are strongly correlated, so most of its gradient lies along a few directions. Adam scales each weight,
and cannot take a long step along a weak direction that mixes weights. In the rotated axes it can.
"""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.config.settings import LearningSettings
from asyncrl.graphs.step import Capture
from asyncrl.learners.optim.base import MIN_SQUARE, Optimizer, bias_correction

_DECAY = 0.98
_RIDGE = 1e-7  # as a fraction of the trace: without it, the axes of idle units would be made of rounding errors
_COVARIANCE_UPDATES = 10  # between refreshes of the axes: a covariance update costs as much as a rotation
_MOMENTUM_MARGIN = 3.0  # Adam's own ratio of the moments stays below this many times that of its first step
_WARMUP_STEPS = 20
"""The axes change fastest at first, so these steps all update the covariances, and refresh the axes more often."""


class _RotatedWeight:
    """One weight's views of the flat tensors, and the covariance and axes of each side that is rotated.

    Side 0 is the layer's outputs, and side 1 all its other dimensions.
    """

    def __init__(self, flat: list[Tensor], sides: dict[int, tuple[Tensor, Tensor]]) -> None:
        self.gradient, self.first, self.second = flat
        self._sides = sides

    def rotate(self, x: Tensor, back: bool = False) -> None:
        rotated = x.flatten(1)
        for side, (_, axes) in self._sides.items():
            rotation = axes.T if back else axes
            rotated = rotated @ rotation if side else rotation.T @ rotated
        x.copy_(rotated.view_as(x))

    def update_covariances(self, decay: Tensor) -> None:
        for side, (covariance, _) in self._sides.items():
            g = self.gradient.flatten(1).T if side else self.gradient.flatten(1)
            covariance.mul_(decay).addmm_(g, g.T, alpha=1 - _DECAY)

    def refresh_axes(self, max_ratio: float) -> None:
        """One step of orthogonal iteration, strongest axis first. The moments follow their axes.

        The first moment may turn onto an axis that has had no gradient, and would take a huge step there. So it is
        clipped to `max_ratio` times the root of the second.

        The slow part works on copies, since the statistics may be shared with processes that outlive this one.
        """
        first, second, refreshed = self.first.clone(), self.second.flatten(1), []
        self.rotate(first, back=True)
        for side, (covariance, axes) in self._sides.items():
            covariance.masked_fill_(covariance.abs() < MIN_SQUARE, 0)
            image = (covariance / covariance.trace().clamp(min=MIN_SQUARE)) @ axes
            order = (image * axes).sum(0).argsort(descending=True, stable=True)
            second = second.index_select(side, order)
            refreshed.append((axes, torch.linalg.qr(image.add_(axes, alpha=_RIDGE)[:, order]).Q))
        for axes, new in refreshed:
            axes.copy_(new)
        self.rotate(first)
        self.second.copy_(second.view_as(self.second))
        bound = self.second.sqrt().mul_(max_ratio)
        self.first.copy_(first.clamp_(-bound, bound))


class Soap(Optimizer):
    """Both moments are kept in the rotated axes. Biases, and sides that are too long, get plain Adam."""

    MOMENTS, ELEMENTWISE = ("first", "second"), False

    def __init__(self, model: nn.Module, settings: LearningSettings, capture: Capture | None = None) -> None:
        super().__init__(model, settings, capture)
        self._attempts = 0
        self._rotated: dict[str, list[int]] = {}
        for name, parameter in self._parameters.items():
            for side, size in enumerate(parameter.flatten(1).shape if parameter.dim() > 1 else ()):
                if 1 < size <= settings.soap_max_side:
                    self._rotated.setdefault(name, []).append(side)
                    self.statistics[f"covariance {side} {name}"] = self.weights.new_zeros(size, size)
                    self.statistics[f"axes {side} {name}"] = torch.eye(size, device=self.weights.device)

    @functools.cached_property
    def _matrices(self) -> list[_RotatedWeight]:
        """Built at the first step, since the Hogwild communicator may first move the statistics into shared memory."""
        statistics = self.statistics
        views = [self._views(x) for x in (self.gradient, statistics["first"], statistics["second"])]
        return [
            _RotatedWeight(
                [view[name] for view in views],
                {side: (statistics[f"covariance {side} {name}"], statistics[f"axes {side} {name}"]) for side in sides},
            )
            for name, sides in self._rotated.items()
        ]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._attempts = int(state["steps"])

    def _begin_step(self) -> bool:
        """Refresh the axes if that is due, and return whether this step updates the covariances.

        A GPU's count of steps is not read back, so its schedule counts the skipped steps too.
        """
        every, on_cpu = self.settings.soap_refresh_every, self.weights.is_cpu
        self._attempts += 1
        steps = int(self.statistics["steps"]) + 1 if on_cpu else self._attempts
        warming_up = steps < _WARMUP_STEPS
        due = steps % every == 0 or (warming_up and steps.bit_count() == 1)
        if due and not (on_cpu and not self.gradient.dot(self.gradient).isfinite()):
            first_ratio = (1 - self.settings.adam_beta1) / math.sqrt(1 - self.settings.adam_beta2)
            for matrix in self._matrices:
                matrix.refresh_axes(_MOMENTUM_MARGIN * max(first_ratio, 1))
        return warming_up or steps % max(every // _COVARIANCE_UPDATES, 1) == 0

    def _apply(self, weights: Tensor, learning_rate: Tensor, finite: Tensor, variant: Hashable) -> None:
        s, first, second = self.settings, self.statistics["first"], self.statistics["second"]
        gradient, enabled = self._finite_gradient(finite), finite.float()
        steps, decay = self.statistics["steps"].add_(enabled).clamp(min=1), 1 - (1 - _DECAY) * enabled
        for matrix in self._matrices:
            if variant:
                matrix.update_covariances(decay)
            matrix.rotate(matrix.gradient)
        first.lerp_(gradient, (1 - s.adam_beta1) * enabled)
        second.lerp_(gradient.square_().clamp_(min=MIN_SQUARE), (1 - s.adam_beta2) * enabled)
        std = torch.div(second, bias_correction(s.adam_beta2, steps), out=gradient).sqrt_().add_(s.adam_eps)
        direction = torch.div(first, std, out=gradient)
        for matrix in self._matrices:
            matrix.rotate(matrix.gradient, back=True)
        weights.addcmul_(direction, -learning_rate * enabled / bias_correction(s.adam_beta1, steps))
