"""What an extension sees: a batch's fields, and what the network makes of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from asyncrl.core.errors import SettingsError
from asyncrl.core.spaces import MASK
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.distributions import Distribution
from asyncrl.models.model import Features, Model
from asyncrl.models.q_network import QNetwork
from asyncrl.models.sac_network import SacNetwork
from asyncrl.ops.statistics import AllReduce

_Q_TEMPERATURE = 0.1
"""In the reward scale's units, where a typical reward is about 1."""


@dataclass(frozen=True, eq=False)
class ExtensionBatch(Mapping[str, Tensor]):
    """Fields of shape [T, B, ...]. The network's outputs are computed when they are first read."""

    _fields: Mapping[str, Tensor]
    _model: Model
    _state: Tensor
    _features: Features | None
    """From the update's own forward pass, if there has been one."""
    all_reduce: AllReduce
    steps: Tensor
    """How many steps the run has collected since the extension was added."""
    generator: torch.Generator
    """For random numbers on the batch's device."""

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._fields:
            raise KeyError(f"the batch has no field {name!r}. It has {', '.join(self._fields)}")
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def mean(self, x: Tensor) -> Tensor:
        """The mean of x [T, B] over the valid steps of all ranks, with no gradient."""
        valid = self["valid"]
        total, count = self.all_reduce(torch.stack((torch.where(valid, x.detach().float(), 0).sum(), valid.sum())))
        return total / count.clamp(min=1)

    def with_observations(self, fields: Mapping[str, Tensor]) -> "ExtensionBatch":
        """A batch of other observations [T, B, ...], as episodes that start at their first timestep."""
        length, width = next(iter(fields.values())).shape[:2]
        zeros, actions = self._state.new_zeros(length, width), self["action"].shape[2:]
        first = (torch.arange(length, device=zeros.device) == 0).unsqueeze(1).expand(length, width)
        others = {
            "first": first,
            "valid": zeros == 0,
            "prev_reward": zeros,
            "prev_action": zeros.new_zeros(length, width, *actions),
        }
        state = zeros.new_zeros(width, self._model.state_size)
        return replace(self, _fields=others | dict(fields), _state=state, _features=None)

    def seen_by(self, model: Model) -> "ExtensionBatch":
        """The same fields with another network, whose recurrent state starts from 0."""
        return replace(
            self, _model=model, _state=self._state.new_zeros(len(self._state), model.state_size), _features=None
        )

    @cached_property
    def encoder_inputs(self) -> tuple[Any, ...]:
        return self._model.inputs(self)

    @property
    def encoder_features(self) -> Tensor:
        return self._computed.encoded[0].float()

    @property
    def features(self) -> Tensor:
        """The core's outputs, which the policy's head reads."""
        return self._computed.outputs[0]

    @cached_property
    def policy(self) -> Distribution | None:
        """An on-policy actor-critic's distribution over actions."""
        if not isinstance(model := self._model, ActorCritic):
            return None
        return model.distribution(model.distribution_parameters(self.features), self.get(MASK))

    @cached_property
    def q_values(self) -> Tensor | None:
        """A Q learner's value of each joint action, in the units of its reward scale."""
        if not isinstance(model := self._model, QNetwork):
            return None
        return model.values(model.predict(self.features, self.generator), self.get(MASK))

    @cached_property
    def state_values(self) -> Tensor:
        """In the units of the reward."""
        if isinstance(model := self._model, ActorCritic):
            return model.denormalize(model.values(self._computed.outputs[-1])).float()
        values = model.state_values(self.features) if isinstance(model, SacNetwork) else self._q()[1].amax(-1)
        return model.inputs.rewards.denormalize(values)

    @cached_property
    def greedy_actions(self) -> Tensor:
        if self.policy:
            return self.policy.mode()
        if isinstance(self._model, SacNetwork):
            return self._model.policy(self.features).mode()
        model, q_values = self._q()
        return model.actions.split(q_values.argmax(-1))

    def log_prob(self, actions: Tensor) -> Tensor:
        """For a Q learner, under a softmax of its values."""
        if self.policy:
            return self.policy.log_prob(actions)
        if isinstance(self._model, SacNetwork):
            return self._model.policy(self.features).log_prob(actions)
        model, q_values = self._q()
        log_p = (q_values / _Q_TEMPERATURE).log_softmax(-1)
        return log_p.gather(-1, model.actions.join(actions).unsqueeze(-1)).squeeze(-1)

    def _q(self) -> tuple[QNetwork, Tensor]:
        if not isinstance(self._model, QNetwork) or self.q_values is None:
            raise SettingsError("A custom algorithm has no outputs that an extension could read. Use its features.")
        return self._model, self.q_values

    @cached_property
    def _computed(self) -> Features:
        if self._features:
            return self._features
        with self._model.watching_features() as seen:
            self._model.features(self, self._state)
        return seen
