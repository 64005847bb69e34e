"""What the pipeline asks of an algorithm."""

import importlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import FieldSpec
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.recipe import M, Recipe
from asyncrl.models.encoders import Timesteps
from asyncrl.models.layers import skip_init
from asyncrl.models.model import Model
from asyncrl.system.torch_defaults import float32_default


class AlgorithmImplementation(ABC, Generic[M]):
    """The class that an `AlgorithmSpec` names. It is small and picklable, and each process builds its part from it."""

    value_needs_mask: ClassVar[bool] = False
    """True for Q learners, whose `act` also records values in the `RewardScaler`'s units, not the reward's."""

    def __init__(self, config: Config, spaces: Spaces) -> None:
        self.config, self.spaces = config, spaces
        self.hogwild = config.spec.hogwild
        """Whether every rollout worker trains on its own trajectories, with shared weights."""

    @abstractmethod
    def build_model(self) -> M: ...

    @abstractmethod
    def recipe(self, model: M, communicator: Communicator) -> Recipe[M, Any]:
        """The parts of an update of `model`, which is already on its device."""

    @abstractmethod
    def fields(self, model: M) -> dict[str, FieldSpec]:
        """What `act` records in a trajectory beside the action."""

    @abstractmethod
    def act(
        self, model: M, timesteps: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """`action` and the `fields` for [1, B] timesteps, and the next state. Greedy if there is no generator."""

    @abstractmethod
    def value(self, model: M, timesteps: Timesteps, state: Tensor) -> Tensor:
        """The value of [1, B] timesteps, in the units of the trained reward."""

    @abstractmethod
    def evaluate_actions(self, model: M, timesteps: Timesteps, state: Tensor) -> dict[str, Tensor]:
        """What `Sampler.evaluate` returns for [T + 1, B] timesteps, with gradients."""

    def outputs(self, model: M, timesteps: Timesteps, state: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """What `Policy.module` returns for [1, B] timesteps, and the next state."""
        return self.act(model, timesteps, state, None)

    def has_value(self, model: M) -> bool:
        return True

    def acts_statically(self, model: M) -> bool:
        """Whether `act` can be captured."""
        return True

    def empty_model(self) -> M:
        """A model whose weights are about to be loaded. It skips the initialisation, which is slow."""
        with skip_init(), float32_default(), torch.random.fork_rng(devices=[]):
            return self.build_model()

    def max_timesteps(self) -> int:
        """The most timesteps that the learner holds in batches, for the memory check."""
        c = self.config
        if c.spec.data_source == "replay":
            return 3 * c.batch_size // c.sequence_length * (c.burn_in + c.sequence_length + 1)
        if c.spec.data_source == "epochs":
            return 2 * c.num_envs * c.rollout
        return (c.circular_buffer_size + 1) * c.largest_batch_size

    def steps_before_training(self) -> int:
        """About how many steps are collected before the first update."""
        c = self.config
        if c.spec.data_source == "replay":
            return c.replay_start + c.num_envs * c.sequence_length
        return c.num_envs * c.rollout if c.spec.data_source == "epochs" else c.batch_size

    def data_bytes(self, model: M) -> int:
        """The memory that the data source takes, beside its batches."""
        return 0

    def check_resources(self, model: M, free_memory: int, folder: Path, resume: bool) -> None:
        """Refuse the run if the data source does not fit in the memory that is left, or in its folder."""

    def log_summary(self) -> None:
        """Log what the user should know of the network at start-up."""


def make_algorithm(config: Config, spaces: Spaces) -> AlgorithmImplementation[Any]:
    if spaces.continuous_size and not config.spec.continuous_actions:
        raise SettingsError(
            f"{config.algo} learns a value for each action, so it cannot take the continuous actions in "
            f"{spaces.action_space}. Use --algo appo or sac, or wrap the env to give it discrete ones."
        )
    if spaces.action_choices and not config.spec.discrete_actions:
        raise SettingsError(
            f"{config.algo} follows the gradient of a value along the action, so it cannot take the discrete actions "
            f"in {spaces.action_space}. Use --algo appo, or rainbow to learn from a replay."
        )
    module, _, name = config.spec.implementation.partition(":")
    return getattr(importlib.import_module(module), name)(config, spaces)


def in_reward_units(model: Model, action_values: Tensor, timesteps: Timesteps) -> Tensor:
    """The result has the dtype of the timesteps' rewards."""
    return model.inputs.rewards.denormalize(action_values.to(timesteps["prev_reward"].dtype))
