"""What the pipeline asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import FieldSpec
from asyncrl.learners.communicator import Communicator
from asyncrl.models.encoders import Timesteps
from asyncrl.models.layers import skip_init
from asyncrl.models.model import Model
from asyncrl.system.torch_defaults import float32_default

M = TypeVar("M", bound=Model)


class Learner(ABC):
    """Trains a model. Its owner calls `update` while it is `ready`, and otherwise `add`s a trajectory."""

    publishes_each_update: ClassVar[bool] = True
    """Otherwise the actors get its weights only once it is no longer `ready`, as in lock step."""
    updates = 0
    fraction_done = 0.0
    """Of the run, for schedules. The owner sets it."""

    @abstractmethod
    def ready(self) -> bool: ...

    @abstractmethod
    def room(self) -> int:
        """How many agents' trajectories it wants next."""

    @abstractmethod
    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        """Copy what is needed. The arrays are reused once this returns."""

    @abstractmethod
    def update(self, learning_rate: float) -> dict[str, Tensor]:
        """Take one optimiser step, without waiting for the device.

        The result is scalar metrics. It has `trained_steps`, and `skipped`, which is 1 if the gradient was not
        finite and so was not applied.
        """

    def counters(self) -> dict[str, Any]:
        """Totals and current figures to report."""
        return {"updates": self.updates}

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs beside the model, as tensors and plain values."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def retune(self, config: Config) -> None:  # noqa: B027
        """Go on with other values of the settings that population-based training changes."""

    def take_over(self, state: Mapping[str, Any]) -> None:
        """Go on from another learner's state, whose weights the model now has. The counts stay this one's own."""
        self.load_state_dict({**state, **{name: x for name, x in self.state_dict().items() if type(x) is int}})
        self.updates += 1  # the count is also the version of the weights

    def open_data(self, folder: Path, resume: bool) -> float:
        """Keep in `folder` what is too large for a checkpoint. The result is the seconds between saves, or 0."""
        return 0.0

    def save_data(self, wait: bool) -> None:  # noqa: B027
        """Save that data: in the background, or with `wait` before returning."""

    def take_notices(self) -> list[str]:
        """What there is to tell the user since the last call."""
        return []

    def close(self) -> None:  # noqa: B027
        pass


class BaseAlgorithm(ABC, Generic[M]):
    """A small, picklable description from which each process builds the part that it needs."""

    hogwild: ClassVar[bool] = False
    """Every rollout worker trains on its own trajectories, and they share the weights."""
    values_actions: ClassVar[bool] = False
    """Its `value` is that of the best legal action, and so needs the mask. What `act` records is in other units."""

    def __init__(self, config: Config, spaces: Spaces) -> None:
        self.config, self.spaces = config, spaces

    @abstractmethod
    def build_model(self) -> M: ...

    @abstractmethod
    def build_learner(self, model: M, communicator: Communicator) -> Learner: ...

    @abstractmethod
    def fields(self, model: M) -> dict[str, FieldSpec]:
        """What `act` records in a trajectory beside the action."""

    @abstractmethod
    def act(
        self, model: M, rows: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """`action` and the algorithm's columns for [1, B] rows, and the next state. Greedy with no generator."""

    @abstractmethod
    def value(self, model: M, rows: Timesteps, state: Tensor) -> Tensor:
        """The value of [1, B] rows, in the units of the trained reward."""

    def has_value(self, model: M) -> bool:
        return True

    @abstractmethod
    def evaluate_actions(self, model: M, rows: Timesteps, state: Tensor) -> dict[str, Tensor]:
        """What a learner outside asyncrl needs of [T + 1, B] rows, with gradients."""

    @abstractmethod
    def max_timesteps(self) -> int:
        """How many rows the learner holds at most, for the check of memory."""

    def steps_before_training(self) -> int:
        """About how many are collected before the first update."""
        return self.config.batch_size

    def data_bytes(self, model: M) -> int:
        """The memory that the learner's data takes, beside its batches."""
        return 0

    def check_resources(self, model: M, free_memory: int, folder: Path, resume: bool) -> None:
        """Refuse the run if the learner's data does not fit in the memory that is left, or in its folder."""

    def remarks(self) -> Iterable[str]:
        """What to tell the user at the start."""
        return ()

    def empty_model(self) -> M:
        """A model whose weights are about to be loaded. It skips the starting weights, which are slow to draw."""
        with skip_init(), float32_default(), torch.random.fork_rng(devices=[]):
            return self.build_model()
