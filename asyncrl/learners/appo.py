"""APPO in its two forms.

`impact` (Luo et al. 2020) takes the probability ratio against a target network. `clipped` (Petrenko et al. 2020)
takes it against the policy that acted.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.spaces import MASK
from asyncrl.learners.actor_critic import ActorCriticAlgorithm, ActorCriticLearner, Comparison
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batches import Batch
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.distributions import Distribution
from asyncrl.ops import losses

_MAX_RATIO = 20.0


class AppoLearner(ActorCriticLearner):
    def __init__(self, model: ActorCritic, communicator: Communicator, config: Config) -> None:
        self._target = copy.deepcopy(model).requires_grad_(False) if config.appo_form == "impact" else None
        self._target_updates = 0
        super().__init__(model, communicator, config)

    def _compare(self, batch: Batch, parameters: Tensor, policy: Distribution, log_prob: Tensor) -> Comparison:
        if self._target is None:
            acted = super()._compare(batch, parameters, policy, log_prob)
            return acted._replace(ratio=acted.ratio.clamp(1 / _MAX_RATIO, _MAX_RATIO))
        steps = batch.steps
        target = self._model.distribution(self._target_parameters(self._target, batch, parameters), steps.get(MASK))
        target_log_prob = target.log_prob(steps["action"])
        ratio = losses.impact_ratio(log_prob, target_log_prob, steps["log_prob"])
        return Comparison(ratio, target.kl(policy), target_log_prob)

    def _target_parameters(self, target: ActorCritic, batch: Batch, live: Tensor) -> Tensor:
        """The target network's action distribution on a batch, computed at most once for each refresh."""
        refresh = self.updates % self.config.target_update_every == 0 or not self._target_updates
        if refresh:
            target.load_state_dict(self._model.state_dict())
            self._target_updates += 1
        key = f"target {self._target_updates}"
        if key not in batch.cache:
            batch.cache = {key: live.detach() if refresh else target(batch.steps, batch.state)[0]}
        return batch.cache[key]

    def _returns(self, batch: Batch, values: Tensor, valid: Tensor, valued_log_prob: Tensor) -> tuple[Tensor, Tensor]:
        if self.config.with_vtrace or self._target is not None:
            return super()._returns(batch, values, valid, valued_log_prob)
        if not batch.cache:  # once for each batch, on the values at acting time; row T has none of those
            acting_values = torch.cat((self._acting_values(batch.steps), values[-1:]))
            returns, advantages = super()._returns(batch, acting_values, valid, valued_log_prob)
            batch.cache = {"returns": returns, "advantages": advantages}
        return batch.cache["returns"], batch.cache["advantages"]

    def _policy_terms(self, log_prob: Tensor, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        e = self.config.ppo_clip_ratio
        return losses.clipped_terms(ratio, advantages, 1 / (1 + e) if self._target is None else 1 - e, 1 + e)

    def counters(self) -> dict[str, Any]:
        return super().counters() | ({} if self._target is None else {"target_updates": self._target_updates})

    def state_dict(self) -> dict[str, Any]:
        target = None if self._target is None else self._target.state_dict()
        return super().state_dict() | {"target": target, "target_updates": self._target_updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self._target is not None and state["target"] is not None:
            self._target.load_state_dict(state["target"])
            self._target_updates = state["target_updates"]


class Appo(ActorCriticAlgorithm):
    learner = AppoLearner
