"""The Q network: one tower, and a head that may be dueling, noisy and distributional."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from asyncrl.config.settings import Config
from asyncrl.core.spaces import Spaces
from asyncrl.models.encoders import Timesteps
from asyncrl.models.joint_actions import JointActions
from asyncrl.models.layers import dense, mlp
from asyncrl.models.model import Model
from asyncrl.models.noisy import NoisyLinear
from asyncrl.ops.q_learning import rescale, unscale

_COSINES = 64


def make_atoms(config: Config) -> Tensor:
    """The support of a categorical return distribution. With `value_rescaling`, it is evenly spaced once rescaled."""
    ends = torch.tensor([config.v_min, config.v_max], dtype=torch.float64)
    low, high = (rescale(ends) if config.value_rescaling else ends).tolist()
    atoms = torch.linspace(low, high, config.num_atoms, dtype=torch.float64)
    return (unscale(atoms) if config.value_rescaling else atoms).float()


class Prediction(NamedTuple):
    outputs: Tensor
    """[..., N, actions]: one value, the logits of N atoms, or N quantiles. Values are in the network's units."""
    levels: Tensor | None = None
    """[..., N]: the quantile levels."""

    def for_actions(self, actions: Tensor) -> Tensor:
        """The outputs [..., N] of the given actions."""
        return self.outputs.take_along_dim(actions[..., None, None], -1).squeeze(-1)


class QNetwork(Model):
    """The learner sets `epsilon`, which reaches the actors with the weights. Evaluation mode is deterministic."""

    epsilon: Tensor
    atoms: Tensor
    frequencies: Tensor

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__(spaces, config, towers=1)
        self._config = c = config
        self.actions = JointActions(spaces.action_choices)
        width = c.num_atoms if c.distributional == "c51" else 1
        self.advantage = self._stream(width * self.actions.count)
        self.state_value = self._stream(width) if c.dueling else None
        self._noisy = [layer for layer in self.modules() if isinstance(layer, NoisyLinear)]
        self.register_buffer("epsilon", torch.tensor(c.epsilon_start))
        if c.distributional == "c51":
            self.register_buffer("atoms", make_atoms(c), persistent=False)
        elif c.distributional == "iqn":
            self.embedding = dense(_COSINES, self.feature_size, 1.0)
            self.register_buffer("frequencies", torch.pi * torch.arange(1, _COSINES + 1), persistent=False)

    def forward(self, timesteps: Timesteps, state: Tensor) -> tuple[Tensor, Tensor]:
        """Features [T, B, feature_size] for `predict`, and the final recurrent state."""
        [features], state = self.features(timesteps, state)
        return features, state

    def draw_noise(self, generator: torch.Generator | None) -> None:
        if self.training:
            for layer in self._noisy:
                layer.draw(generator)

    def predict(self, features: Tensor, generator: torch.Generator | None) -> Prediction:
        levels = self._levels(features, generator) if self._config.distributional == "iqn" else None
        if levels is not None:
            features = features.unsqueeze(-2) * self.embedding((levels.unsqueeze(-1) * self.frequencies).cos()).relu()
        leading = features.shape[: -1 if levels is None else -2]
        outputs = self._apply_stream(self.advantage, features).reshape(*leading, -1, self.actions.count)
        if self.state_value is not None:
            values = self._apply_stream(self.state_value, features).reshape(*leading, -1, 1)
            outputs = outputs + (values - outputs.mean(-1, keepdim=True))
        return Prediction(outputs, levels)

    def values(self, prediction: Prediction, mask: Tensor | None) -> Tensor:
        """Q [..., actions] in the units of `inputs.rewards`, and `ILLEGAL` where masked."""
        if self._config.distributional == "c51":
            values = (prediction.outputs.softmax(-2) * self.atoms.unsqueeze(-1)).sum(-2)
        else:
            values = self.unscale(prediction.outputs)
            values = values.squeeze(-2) if prediction.levels is None else values.mean(-2)
        return self.actions.mask_illegal(values, mask)

    def rescale(self, values: Tensor) -> Tensor:
        """Map values to the head's output scale. This is the identity unless `value_rescaling` is on."""
        return rescale(values) if self._config.value_rescaling else values

    def unscale(self, values: Tensor) -> Tensor:
        """The inverse of `rescale`."""
        return unscale(values) if self._config.value_rescaling else values

    def _levels(self, features: Tensor, generator: torch.Generator | None) -> Tensor:
        count, device = self._config.num_quantiles, features.device
        if self.training:
            return torch.rand((*features.shape[:-1], count), generator=generator, device=device)
        return ((torch.arange(count, device=device) + 0.5) / count).expand(*features.shape[:-1], count)

    def _stream(self, outputs: int) -> nn.ModuleList:
        c = self._config
        size = (self.feature_size, *c.q_head_layers)[-1]

        def noisy(inputs: int, outputs: int) -> nn.Module:
            return NoisyLinear(inputs, outputs, c.noisy_sigma)

        hidden = mlp(self.feature_size, c.q_head_layers, c, noisy if c.noisy else None)
        return nn.ModuleList([hidden, noisy(size, outputs) if c.noisy else dense(size, outputs, c.action_init_gain)])

    def _apply_stream(self, stream: nn.ModuleList, features: Tensor) -> Tensor:
        hidden, last = stream
        with self.lower_precision(features.device):
            features = hidden(features)
        return last(features.float())  # in bf16, close values would tie
