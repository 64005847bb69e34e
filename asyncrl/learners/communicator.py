"""Who a learner trains with."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.config.settings import LearningSettings
from asyncrl.core.trajectory import FieldSpec
from asyncrl.learners.optim import make_optimizer
from asyncrl.learners.optim.base import Optimizer


class Communicator:
    """A learner on its own.

    Every statistic of a batch and every gradient passes through here, so that learners which share a policy
    need only another implementation of these methods.
    """

    size = 1
    """How many learners make each update together."""

    def join(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Called once, by the learner as it is built."""

    def total(self, x: Tensor, largest: bool = False) -> Tensor:
        """x summed over the team, or with `largest` its elementwise maximum."""
        return x

    def totals(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same for several scalars."""
        return dict(parts)

    def rescale(self, parameter: Tensor, factor: Tensor, offset: Tensor | float = 0.0) -> None:
        """Multiply a parameter and add to it, outside of the optimiser's step."""
        parameter.data.mul_(factor).add_(offset)

    def apply(self, optimizer: Optimizer, learning_rate: float) -> Tensor:
        """Apply the gradient that is in `optimizer`, and return its norm before clipping."""
        return optimizer.step(learning_rate)


class HogwildCommunicator(Communicator):
    """Learners that apply their own gradients to the same weights, with no lock (Mnih et al. 2016).

    Each works on its own copy of the weights. The optimiser's and the normalisers' statistics are the shared ones
    themselves. The `founder`'s values are those that all start from.

    A race costs an elementwise optimiser a step of some weights. Another kind has statistics that make sense only
    together, so its steps take turns at the `lock`.
    """

    def __init__(
        self, shared: Mapping[str, np.ndarray], lock: Callable[[], AbstractContextManager[None]], founder: bool
    ) -> None:
        self._shared, self._lock, self._founder = shared, lock, founder
        self._weights = torch.from_numpy(shared["weights"])

    @staticmethod
    def layout(model: nn.Module, settings: LearningSettings) -> dict[str, FieldSpec]:
        """The optimiser takes over the model's parameters, so it should be a spare one."""
        optimizer = make_optimizer(model, settings)
        shared = {"weights": optimizer.weights} | optimizer.statistics | _statistics(model)
        return {name: FieldSpec(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for name, x in shared.items()}

    def join(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._own_weights, self._takes_turns = optimizer.weights, not optimizer.ELEMENTWISE
        if self._founder:
            self._weights.copy_(optimizer.weights)
        for name, own in (optimizer.statistics | _statistics(model)).items():
            shared = torch.from_numpy(self._shared[name])
            own.data = shared.copy_(own) if self._founder else shared

    def rescale(self, parameter: Tensor, factor: Tensor, offset: Tensor | float = 0.0) -> None:
        super().rescale(parameter, factor, offset)
        self._weights.narrow(0, int(parameter.storage_offset()), parameter.numel()).mul_(factor).add_(offset)

    def apply(self, optimizer: Optimizer, learning_rate: float) -> Tensor:
        with self.turn():
            return optimizer.step(learning_rate, self._weights)

    def turn(self) -> AbstractContextManager[None]:
        """Within, the optimiser's statistics agree with one another."""
        return self._lock() if self._takes_turns else nullcontext()

    def pull(self) -> None:
        """Copy the shared weights into this learner's model."""
        self._own_weights.copy_(self._weights)


def _statistics(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}
