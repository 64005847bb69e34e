"""SAC's network: one tower, whose features an actor and twin critics read."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from asyncrl.config.settings import Config
from asyncrl.core.spaces import Spaces
from asyncrl.models.distributions import SquashedGaussian
from asyncrl.models.encoders import Timesteps
from asyncrl.models.layers import dense, mlp
from asyncrl.models.model import Model
from asyncrl.models.q_network import make_atoms

_MIN_LOG_STD, _MAX_LOG_STD = -20.0, 2.0
_INITIAL_DECAY = 20.0


class TwinCritics(nn.Module):
    """Values are in the units of the model's `RewardScaler`."""

    atoms: Tensor | None

    def __init__(self, inputs: int, config: Config) -> None:
        super().__init__()
        c = dataclasses.replace(config, layer_norm=config.layer_norm or config.critic_layer_norm)
        width, outputs = (inputs, *c.q_head_layers)[-1], c.num_atoms if c.distributional else 1
        heads = [dense(width, outputs, c.action_init_gain) for _ in range(2)]
        self.twins = nn.ModuleList(nn.Sequential(mlp(inputs, c.q_head_layers, c), head) for head in heads)
        self.register_buffer("atoms", make_atoms(c) if c.distributional else None, persistent=False)
        if self.atoms is not None:  # start near 0, since a wide distribution would take many updates to narrow
            from_zero = (torch.arange(outputs) - self.atoms.abs().argmin()).abs()
            for head in heads:
                head.bias.data.copy_(-_INITIAL_DECAY * from_zero / outputs)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """[2, ..., N]: each twin's value, or its logits of the atoms."""
        inputs = torch.cat((features, actions), -1)
        return torch.stack([twin(inputs) for twin in self.twins])

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1) if self.atoms is None else (outputs.softmax(-1) * self.atoms).sum(-1)

    def lower_value(self, features: Tensor, actions: Tensor) -> Tensor:
        return torch.minimum(*self.values(self(features, actions)))

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """A pass within this context gives gradients to its inputs, and none to the weights."""
        self.requires_grad_(False)
        try:
            yield
        finally:
            self.requires_grad_(True)


class SacNetwork(Model):
    """Only the critics train the tower (Yarats et al. 2021). For plain vectors it has no layers by default."""

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__(spaces, config, towers=1, heads_mix=True)
        c, actions = config, spaces.continuous_size
        head = dense((self.feature_size, *c.actor_layers)[-1], 2 * actions, c.action_init_gain)
        nn.init.constant_(head.bias[actions:], math.log(c.initial_stddev))
        self.actor = nn.Sequential(mlp(self.feature_size, c.actor_layers, c), head)
        self.critics = TwinCritics(self.feature_size + actions, c)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(c.initial_alpha)))

    def forward(self, timesteps: Timesteps, state: Tensor) -> tuple[Tensor, Tensor]:
        """Features [T, B, feature_size], and the final recurrent state."""
        [features], state = self.features(timesteps, state)
        return features, state

    def policy(self, features: Tensor) -> SquashedGaussian:
        mean, log_std = self.actor(features).chunk(2, -1)
        return SquashedGaussian(mean, log_std.clamp(_MIN_LOG_STD, _MAX_LOG_STD))

    def state_values(self, features: Tensor, policy: SquashedGaussian | None = None) -> Tensor:
        """The lower twin's value of the greedy action. `policy` saves a pass, if the caller has it."""
        return self.critics.lower_value(features, (policy or self.policy(features)).mode())
