"""The actor-critic learner. As it stands it is IMPALA with V-trace, and A2C without. docs/algorithms.md has the loss.

The rest of the family changes the policy that an update is measured against, the policy loss, or the batches.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import FieldSpec
from asyncrl.learners.base import BaseAlgorithm
from asyncrl.learners.buffered import BufferedLearner
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batches import Batch
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.distributions import Distribution
from asyncrl.models.encoders import Timesteps
from asyncrl.ops import losses
from asyncrl.ops.returns import constant_value, gae, vtrace
from asyncrl.ops.statistics import explained_variance, standardize

_MAX_SYMMETRIC_KL = 30.0


class Comparison(NamedTuple):
    """The live policy against the one that it should stay close to, for each step."""

    ratio: Tensor
    kl: Tensor
    valued_log_prob: Tensor
    """Under the policy whose value V-trace estimates."""


class ActorCriticLearner(BufferedLearner):
    def __init__(self, model: ActorCritic, communicator: Communicator, config: Config) -> None:
        self.config, self._model = config, model
        self._first_own_version = 0
        """Steps from earlier versions are those of weights that have since been replaced by another policy's."""
        if model.returns.enabled:  # see `_start_values`
            model.returns.variance.mul_(model.returns.count > 0)
        super().__init__(model, communicator, config, self._batch_width())
        self._kl_weight = torch.tensor(config.kl_loss_coeff, device=self._optimizer.weights.device)

    def update(self, learning_rate: float) -> dict[str, Tensor]:
        c = self.config
        loss, metrics = self.loss(self._next_batch())
        loss.backward()
        norm = self._communicator.apply(self._optimizer, learning_rate)
        self.updates += 1
        if c.use_kl_loss and c.kl_target and self.updates % c.target_update_every == 0:
            self._kl_weight = losses.adapt_kl_weight(self._kl_weight, metrics["kl"], c.kl_target)
        return metrics | {"grad_norm": norm, "skipped": ~norm.isfinite()}

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of one visit to a batch, and metrics. The first visit also updates the normalisers."""
        c, model, total, steps = self.config, self._model, self._communicator.total, batch.steps
        length, lag = len(steps["valid"]), self.updates - steps["policy_version"]
        valid = steps["valid"] & (lag < c.max_policy_lag) if c.async_rl else steps["valid"]
        if self._first_own_version:
            valid = valid & (steps["policy_version"] >= self._first_own_version)
        count = total(valid.sum())
        divisor = count.clamp(min=1)

        def mean(x: Tensor) -> Tensor:
            return torch.where(valid, x, 0).sum() / divisor

        if batch.uses == 1:
            self._start_values(steps)
            model.inputs.update_statistics(steps, steps["valid"], total)
        parameters, features, _ = model.policy_and_features(batch.rows, batch.state)
        values = model.values(features)
        policy = model.distribution(parameters[:length], steps.get(MASK))
        log_prob = policy.log_prob(steps["action"])
        against = self._compare(batch, parameters[:length], policy, log_prob)

        live_values = model.to_rewards(values.detach())
        returns, advantages = self._returns(batch, live_values, valid, against.valued_log_prob)
        if batch.uses == 1 and model.returns.enabled:
            self._update_returns(returns, valid)
            values = model.values(features)
        advantages = model.returns.scale_down(advantages)
        if c.normalize_advantages:
            advantages = standardize(advantages, valid, total)

        old_values = model.returns(steps["value"])
        terms = self._policy_terms(log_prob, against.ratio, advantages) | {
            "value_loss": losses.value_loss(values[:length], model.returns(returns), old_values, c.ppo_clip_value),
            "entropy": policy.entropy(),
            "kl": against.kl,
            "value_mean": live_values[:length],
        }
        m = {name: mean(x) for name, x in terms.items()}
        if c.exploration_loss == "entropy":
            exploration_loss = -m["entropy"]
        else:
            exploration_loss = mean(policy.symmetric_kl_from_uniform()).clamp(max=_MAX_SYMMETRIC_KL)
        loss = m["policy_loss"] + c.value_loss_coeff * m["value_loss"] + c.exploration_loss_coeff * exploration_loss
        if c.use_kl_loss:
            loss = loss + self._kl_weight * m["kl"]
        m = self._communicator.totals(m | {"loss": loss}) | ({"kl_weight": self._kl_weight} if c.use_kl_loss else {})

        collected = steps["valid"].sum().clamp(min=1)
        m |= {
            "explained_variance": explained_variance(live_values[:length], returns, valid, total),
            "policy_lag_mean": (lag * steps["valid"]).sum() / collected,
            "stale_fraction": (steps["valid"] & ~valid).sum() / collected,
            "trained_steps": count,
        }
        return loss, {name: x.detach() for name, x in m.items()}

    def retune(self, config: Config) -> None:
        super().retune(config)
        self.config = config

    def take_over(self, state: Mapping[str, Any]) -> None:
        super().take_over(state)
        self._first_own_version = self.updates

    def _start_values(self, steps: Timesteps) -> None:
        """Until the returns have statistics, every value is their mean. Make that the constant that fits best.

        Values that started from any other size would stay in the all-time statistics, and drown small rewards.
        """
        if (returns := self._model.returns).enabled:
            value = constant_value(steps["reward"], self._discounts(steps), steps["valid"], self._communicator.total)
            returns.mean.copy_(torch.where(returns.count == 0, value, returns.mean))

    def _update_returns(self, returns: Tensor, valid: Tensor) -> None:
        """Update their statistics, and rescale the value head so that no value changes (van Hasselt et al. 2016).

        Otherwise every value would move with the mean. The next targets would move with them and move the mean again,
        and where no episode terminates, nothing but the discount would hold that loop back.
        """
        statistics, head = self._model.returns, self._model.value_head
        if statistics.enabled:
            mean, std = statistics.mean.clone(), statistics.variance.sqrt()
            statistics.update(returns, valid, self._communicator.total)
            inverse = statistics.inverse_std
            varied = std * inverse > 0
            factor, offset = torch.where(varied, std * inverse, 1), (mean - statistics.mean) * inverse * varied
            self._communicator.rescale(head.weight, factor.float())
            self._communicator.rescale(head.bias, factor.float(), offset.float())

    def _acting_values(self, steps: Timesteps) -> Tensor:
        """The recorded values. Weights from before `_start_values` recorded 0."""
        values, returns = steps["value"], self._model.returns
        return torch.where(values == 0, returns.mean.to(values.dtype), values) if returns.enabled else values

    def _discounts(self, steps: Timesteps) -> Tensor:
        return self.config.gamma * (~steps["terminated"]).to(steps["reward"].dtype)

    def _batch_width(self) -> int:
        return self.config.batch_size // self.config.rollout

    def _next_batch(self) -> Batch:
        return self._buffer.next()

    def _compare(self, batch: Batch, parameters: Tensor, policy: Distribution, log_prob: Tensor) -> Comparison:
        """Against the policy that acted."""
        steps = batch.steps
        acted = self._model.distribution(steps["distribution"], steps.get(MASK))
        return Comparison(losses.plain_ratio(log_prob, steps["log_prob"]), policy.kl(acted), log_prob)

    def _returns(self, batch: Batch, values: Tensor, valid: Tensor, valued_log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """Value targets and advantages, in the units of the reward."""
        c, steps = self.config, batch.steps
        rest = steps["reward"], self._discounts(steps), valid, c.gae_lambda
        return vtrace(values, *rest, valued_log_prob - steps["log_prob"]) if c.with_vtrace else gae(values, *rest)

    def _policy_terms(self, log_prob: Tensor, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        """`policy_loss` for each step, and anything else to report the mean of."""
        return {"policy_loss": losses.policy_gradient(log_prob, advantages)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "optimizer": self._optimizer.state_dict(),
            "batches": self._buffer.admitted,
            "kl_weight": self._kl_weight,
            "kl_loss_coeff": self.config.kl_loss_coeff,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates, self._buffer.admitted = state["updates"], state["batches"]
        self._optimizer.load_state_dict(state["optimizer"])
        if state["kl_loss_coeff"] == self.config.kl_loss_coeff:  # a weight given on resuming wins over the adapted one
            self._kl_weight.copy_(state["kl_weight"])


class ActorCriticAlgorithm(BaseAlgorithm[ActorCritic]):
    learner: ClassVar[type[ActorCriticLearner]] = ActorCriticLearner

    def build_model(self) -> ActorCritic:
        return ActorCritic(self.spaces, self.config)

    def build_learner(self, model: ActorCritic, communicator: Communicator) -> ActorCriticLearner:
        return self.learner(model, communicator, self.config)

    def fields(self, model: ActorCritic) -> dict[str, FieldSpec]:
        value = FieldSpec((), self.spaces.reward_dtype)
        return {"log_prob": FieldSpec(), "value": value, "distribution": FieldSpec((model.distribution.size,))}

    def act(
        self, model: ActorCritic, rows: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        parameters, values, state = model(rows, state)
        policy = model.distribution(parameters, rows.get(MASK))
        action = policy.mode() if generator is None else policy.sample(generator)
        recorded = {
            "log_prob": policy.log_prob(action),
            "value": model.to_rewards(values),
            "distribution": parameters,
        }
        return {"action": action, **recorded}, state

    def value(self, model: ActorCritic, rows: Timesteps, state: Tensor) -> Tensor:
        return model.to_rewards(model(rows, state)[1])

    def evaluate_actions(self, model: ActorCritic, rows: Timesteps, state: Tensor) -> dict[str, Tensor]:
        parameters, values, _ = model(rows, state)
        policy = model.distribution(parameters, rows.get(MASK))
        return {
            "log_prob": policy.log_prob(rows["action"]),
            "entropy": policy.entropy(),
            "value": model.returns.denormalize(values),
        }

    def max_timesteps(self) -> int:
        return (self.config.circular_buffer_size + 1) * self.config.batch_size
