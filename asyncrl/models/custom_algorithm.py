"""`asyncrl.Algorithm`, and the network that uses one as its head."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from asyncrl.config.settings import Config
from asyncrl.core import plugins
from asyncrl.core.spaces import Spaces
from asyncrl.models.model import Model


class Algorithm(nn.Module, ABC):
    """The heads, action selection and loss of a custom algorithm. docs/extending.md describes the batch.

    asyncrl supplies the encoder and the core, samples, batches, optimises and saves. Each process builds the class
    as `cls(feature_size, action_space, config, **algo_kwargs)`. Buffers reach the actors along with the weights.
    """

    capturable: ClassVar[bool] = False
    """Set this if `act` and `loss` only compute with tensors, so that a graph can replay them without their Python."""

    def __init__(self, feature_size: int, action_space: Space[object], config: Config) -> None:
        super().__init__()
        self.feature_size, self.action_space, self.config = feature_size, action_space, config

    @abstractmethod
    def act(self, features: Tensor, mask: Tensor | None, generator: torch.Generator | None) -> Mapping[str, Tensor]:
        """Return `action` for features [B, feature_size], and any other [B, ...] tensors to record, such as `value`.

        An action is the index for each discrete head, then each Box element from -1 to 1. Draw noise from
        `generator`. If that is None, act greedily.
        """

    @abstractmethod
    def loss(self, features: Tensor, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Return `loss` [T, B] for features [T + 1, B, feature_size], and any other [T, B] tensors to log as means."""


class CustomNetwork(Model):
    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__(spaces, config, towers=1)
        build = plugins.find("algo", config.algo)
        self.head: Algorithm = build(
            self.feature_size, spaces.action_space, config, **copy.deepcopy(config.algo_kwargs)
        )

    @property
    def user_modules(self) -> list[nn.Module]:
        return [self.head]
