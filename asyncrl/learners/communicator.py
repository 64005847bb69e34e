"""Reduces gradients and statistics across the learners of one policy."""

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
    """The communicator of a single learner.

    Every statistic of a batch and every gradient passes through here, so that learners which share a policy
    need only another implementation of these methods.
    """

    size = 1
    """How many learners make each update together."""
    shares_state = False
    """Whether other processes change the weights and statistics while an update runs."""

    def join(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Called once for each optimiser, as the learner is built."""

    def all_reduce(self, x: Tensor, largest: bool = False) -> Tensor:
        """x summed over the learners, or with `largest` its elementwise maximum."""
        return x

    def all_reduce_scalars(self, scalars: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The sum of each scalar over the learners, in one collective."""
        return dict(scalars)

    def scale_and_shift(self, parameter: Tensor, factor: Tensor, offset: Tensor | float = 0.0) -> None:
        """Multiply a parameter and add to it, outside of the optimiser's step."""
        parameter.data.mul_(factor).add_(offset)

    def step(self, optimizer: Optimizer, learning_rate: float | Tensor) -> Tensor:
        """Apply the gradient that is in `optimizer`, and return its norm before clipping."""
        return optimizer.step(learning_rate)


class HogwildCommunicator(Communicator):
    """Learners that apply their own gradients to the same weights, with no lock (Mnih et al. 2016).

    Each computes gradients on a local copy of the weights. The optimiser's and the normalisers' statistics live in
    shared memory. The learner with `initializes` writes the values that all start from.

    With an elementwise optimiser, a race only loses one step of some weights. The statistics of any other optimiser
    must be consistent with one another, so its steps hold the `lock`.
    """

    shares_state = True

    def __init__(
        self, shared: Mapping[str, np.ndarray], lock: Callable[[], AbstractContextManager[None]], initializes: bool
    ) -> None:
        self._shared, self._lock, self._initializes = shared, lock, initializes
        self._weights = torch.from_numpy(shared["weights"])

    @staticmethod
    def layout(model: nn.Module, settings: LearningSettings) -> dict[str, FieldSpec]:
        """The optimiser takes over the model's parameters, so it should be a spare one."""
        optimizer = make_optimizer(model, settings)
        shared = {"weights": optimizer.weights} | optimizer.statistics | _statistics(model)
        return {name: FieldSpec(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for name, x in shared.items()}

    def join(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._local_weights, self._needs_lock = optimizer.weights, not optimizer.ELEMENTWISE
        optimizer.stepped = self._weights
        if self._initializes:
            self._weights.copy_(optimizer.weights)
        for name, local in (optimizer.statistics | _statistics(model)).items():
            shared = torch.from_numpy(self._shared[name])
            local.data = shared.copy_(local) if self._initializes else shared

    def scale_and_shift(self, parameter: Tensor, factor: Tensor, offset: Tensor | float = 0.0) -> None:
        super().scale_and_shift(parameter, factor, offset)
        self._weights.narrow(0, int(parameter.storage_offset()), parameter.numel()).mul_(factor).add_(offset)

    def step(self, optimizer: Optimizer, learning_rate: float | Tensor) -> Tensor:
        with self.locked():
            return optimizer.step(learning_rate)

    def locked(self) -> AbstractContextManager[None]:
        """A context in which the optimiser's statistics are consistent."""
        return self._lock() if self._needs_lock else nullcontext()

    def pull(self) -> None:
        """Copy the shared weights into this learner's model."""
        self._local_weights.copy_(self._weights)


def _statistics(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}
