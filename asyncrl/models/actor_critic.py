"""The actor-critic network."""

import math

import torch
from torch import Tensor, nn

from asyncrl.config.settings import Config
from asyncrl.core.spaces import Spaces
from asyncrl.models.distributions import DistributionMaker
from asyncrl.models.encoders import Timesteps
from asyncrl.models.layers import dense
from asyncrl.models.model import Model
from asyncrl.models.normalizer import Normalizer

_MAX_LOG_STD = math.log(1e4)  # as in Sample Factory


class ActorCritic(Model):
    """The value head predicts in the units of `returns`; `denormalize` gives those of the reward."""

    def __init__(self, spaces: Spaces, settings: Config) -> None:
        super().__init__(spaces, settings, towers=1 if settings.actor_critic_share_weights else 2)
        continuous = spaces.continuous_size
        self.distribution = DistributionMaker(spaces)
        self.action_head = dense(self.feature_size, sum(spaces.action_choices) + continuous, settings.action_init_gain)
        self.log_std, self.log_std_head = None, None
        if continuous and settings.adaptive_stddev:
            self.log_std_head = dense(self.feature_size, continuous, settings.action_init_gain)
            nn.init.constant_(self.log_std_head.bias, math.log(settings.initial_stddev))
        elif continuous:
            self.log_std = nn.Parameter(torch.full((continuous,), math.log(settings.initial_stddev)))
        self.value_head = dense(self.critic_feature_size, 1, 1.0)
        self.returns = Normalizer((), settings.normalize_returns)
        self._value_dtype: torch.dtype = getattr(torch, spaces.reward_dtype)

    def forward(self, timesteps: Timesteps, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The action distribution's parameters [T, B, P], the values [T, B] and the final recurrent state."""
        parameters, features, state = self.policy_and_features(timesteps, state)
        return parameters, self.values(features), state

    def available_outputs(self, timesteps: Timesteps, state: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """As `forward`. Without the observations that only the critic sees, there are no values and its state stays."""
        if all(leaf.name in timesteps for leaf in self.inputs.critic_only_leaves):
            return self(timesteps, state)
        [features], state = self.features(timesteps, state, actor_only=True)
        return self.distribution_parameters(features), None, state

    def policy_and_features(self, timesteps: Timesteps, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `forward`, with the critic's features in place of its values."""
        features, state = self.features(timesteps, state)
        return self.distribution_parameters(features[0]), features[-1], state

    def distribution_parameters(self, features: Tensor) -> Tensor:
        parameters = self.action_head(features)
        if self.log_std_head is not None:
            return torch.cat((parameters, self.log_std_head(features).clamp(-_MAX_LOG_STD, _MAX_LOG_STD)), -1)
        if self.log_std is None:
            return parameters
        return torch.cat((parameters, self.log_std.expand(*parameters.shape[:-1], -1)), -1)

    def values(self, features: Tensor) -> Tensor:
        return self.value_head(features).squeeze(-1)

    def denormalize(self, values: Tensor) -> Tensor:
        """Convert the value head's outputs to the units and dtype of the reward."""
        return self.returns.denormalize(values.to(self._value_dtype))

    def reset_reward_statistics(self) -> None:
        super().reset_reward_statistics()
        self.returns.reset()
