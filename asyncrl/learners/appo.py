"""APPO in its two forms.

`impact` (Luo et al. 2020) takes the probability ratio against a target network. `clipped` (Petrenko et al. 2020)
takes it against the policy that acted. docs/appo.md has the formulas.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.learners.base import Algorithm, Learner
from asyncrl.learners.batches import Batch, Batcher, CircularBuffer
from asyncrl.learners.optimizer import Adam
from asyncrl.learners.team import Team
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.encoders import Rows
from asyncrl.ops import losses
from asyncrl.ops.returns import gae, vtrace
from asyncrl.ops.statistics import explained_variance, standardize
from asyncrl.spaces import MASK
from asyncrl.trajectory import Column

_MAX_SYMMETRIC_KL = 30.0


class Appo(Algorithm[ActorCritic]):
    def build_model(self) -> ActorCritic:
        return ActorCritic(self.spaces, self.config)

    def build_learner(self, model: ActorCritic, team: Team) -> "AppoLearner":
        return AppoLearner(model, team, self.config)

    def columns(self, model: ActorCritic) -> dict[str, Column]:
        return {"log_prob": Column(), "value": Column(), "distribution": Column((model.distribution.size,))}

    def act(
        self, model: ActorCritic, rows: Rows, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        parameters, values, state = model(rows, state)
        policy = model.distribution(parameters, rows.get(MASK))
        action = policy.mode() if generator is None else policy.sample(generator)
        recorded = {
            "log_prob": policy.log_prob(action),
            "value": model.returns.undo(values),
            "distribution": parameters,
        }
        return {"action": action, **recorded}, state

    def value(self, model: ActorCritic, rows: Rows, state: Tensor) -> Tensor:
        return model.returns.undo(model(rows, state)[1])

    def held_rows(self) -> int:
        return (self.config.circular_buffer_size + 1) * self.config.batch_size


class AppoLearner(Learner):
    def __init__(self, model: ActorCritic, team: Team, config: Config) -> None:
        self.config = config
        self._model, self._team = model, team
        self._target = copy.deepcopy(model).requires_grad_(False) if config.appo_form == "impact" else None
        self._optimizer = Adam(model, config)
        device = self._optimizer.weights.device
        self._batcher = Batcher(config.batch_size // config.rollout, device)
        self._buffer = CircularBuffer(config.circular_buffer_size, config.num_epochs, self._batcher.full)
        self._kl_weight = torch.tensor(config.kl_loss_coeff, device=device)
        self._target_updates = 0

    def ready(self) -> bool:
        return self._buffer.ready()

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        self._batcher.add({name: x for name, x in trajectory.items() if not name.startswith("episode_")})

    def update(self, learning_rate: float) -> dict[str, Tensor]:
        c = self.config
        loss, metrics = self.loss(self._buffer.next())
        loss.backward()
        norm = self._team.apply(self._optimizer, learning_rate)
        self.updates += 1
        if c.use_kl_loss and c.kl_target and self.updates % c.target_update_every == 0:
            self._kl_weight = losses.adapt_kl_weight(self._kl_weight, self._team.total(metrics["kl"]), c.kl_target)
        return metrics | {"grad_norm": norm, "skipped": ~norm.isfinite()}

    def loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of one visit to a batch, and metrics. It also updates the statistics and the target network."""
        c, model, total = self.config, self._model, self._team.total
        steps = {name: x[:-1] for name, x in batch.rows.items()}
        lag = self.updates - steps["policy_version"]
        valid = steps["valid"] & (lag < c.max_policy_lag)
        count = total(valid.sum())
        divisor = count.clamp(min=1)

        def mean(x: Tensor) -> Tensor:
            return torch.where(valid, x, 0).sum() / divisor

        if batch.uses == 1:
            model.inputs.update_statistics(steps, steps["valid"], total)
        parameters, values, _ = model(batch.rows, batch.state)
        policy = model.distribution(parameters[:-1], steps.get(MASK))
        log_prob = policy.log_prob(steps["action"])

        # The anchor is the policy that this update should stay close to.
        if self._target is not None:
            anchor = model.distribution(self._target_parameters(self._target, batch, parameters), steps.get(MASK))
            valued_log_prob = anchor.log_prob(steps["action"])
            ratio = losses.impact_ratio(log_prob, valued_log_prob, steps["log_prob"])
            low, kl = 1 - c.ppo_clip_ratio, anchor.kl(policy)
        else:
            anchor = model.distribution(steps["distribution"], steps.get(MASK))
            valued_log_prob = log_prob
            ratio = losses.bounded_ratio(log_prob, steps["log_prob"])
            low, kl = 1 / (1 + c.ppo_clip_ratio), policy.kl(anchor)
        high = 1 + c.ppo_clip_ratio

        live_values = model.returns.undo(values.detach())
        returns, advantages = self._returns(batch, steps, live_values, valid, valued_log_prob)
        if batch.uses == 1:
            model.returns.update(returns, valid, total)
        if c.normalize_advantages:
            advantages = standardize(advantages, valid, total)
        else:
            advantages = model.returns.scale_down(advantages)

        policy_loss = mean(losses.clipped_surrogate(ratio, advantages, low, high))
        value_loss = mean(
            losses.value_loss(values[:-1], model.returns(returns), model.returns(steps["value"]), c.ppo_clip_value)
        )
        entropy, kl = mean(policy.entropy()), mean(kl)
        if c.exploration_loss == "entropy":
            exploration_loss = -entropy
        else:
            exploration_loss = mean(policy.symmetric_kl_from_uniform()).clamp(max=_MAX_SYMMETRIC_KL)
        loss = policy_loss + c.value_loss_coeff * value_loss + c.exploration_loss_coeff * exploration_loss
        if c.use_kl_loss:
            loss = loss + self._kl_weight * kl

        collected = steps["valid"].sum().clamp(min=1)
        metrics = {
            "loss": loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": kl,
            "clip_fraction": mean(((ratio < low) | (ratio > high)).float()),
            "value_mean": mean(live_values[:-1]),
            "explained_variance": explained_variance(live_values[:-1], returns, valid, total),
            "policy_lag_mean": (lag * steps["valid"]).sum() / collected,
            "stale_fraction": (steps["valid"] & ~valid).sum() / collected,
            "trained_steps": count,
        }
        if c.use_kl_loss:
            metrics["kl_weight"] = self._kl_weight
        return loss, {name: x.detach() for name, x in metrics.items()}

    def _target_parameters(self, target: ActorCritic, batch: Batch, live: Tensor) -> Tensor:
        """The target network's action distribution on a batch, computed at most once for each refresh."""
        refresh = self.updates % self.config.target_update_every == 0 or not self._target_updates
        if refresh:
            target.load_state_dict(self._model.state_dict())
            self._target_updates += 1
        key = f"target {self._target_updates}"
        if key not in batch.cache:
            rows = {name: x[:-1] for name, x in batch.rows.items()}
            batch.cache = {key: live[:-1].detach() if refresh else target(rows, batch.state)[0]}
        return batch.cache[key]

    def _returns(
        self, batch: Batch, steps: Rows, live_values: Tensor, valid: Tensor, valued_log_prob: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Value targets and advantages, in the units of the reward."""
        c = self.config
        rest = steps["reward"], c.gamma * ~steps["terminated"], valid, c.gae_lambda
        if c.with_vtrace:
            return vtrace(live_values, *rest, valued_log_prob - steps["log_prob"])
        if self._target is not None:
            return gae(live_values, *rest)
        if not batch.cache:  # once for each batch, on the values at acting time; row T has none of those
            returns, advantages = gae(torch.cat((steps["value"], live_values[-1:])), *rest)
            batch.cache = {"returns": returns, "advantages": advantages}
        return batch.cache["returns"], batch.cache["advantages"]

    def counters(self) -> dict[str, int]:
        return super().counters() | ({} if self._target is None else {"target_updates": self._target_updates})

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "optimizer": self._optimizer.state_dict(),
            "target": None if self._target is None else self._target.state_dict(),
            "target_updates": self._target_updates,
            "batches": self._buffer.admitted,
            "kl_weight": self._kl_weight,
            "kl_loss_coeff": self.config.kl_loss_coeff,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates, self._buffer.admitted = state["updates"], state["batches"]
        self._optimizer.load_state_dict(state["optimizer"])
        if self._target is not None and state["target"] is not None:
            self._target.load_state_dict(state["target"])
            self._target_updates = state["target_updates"]
        if state["kl_loss_coeff"] == self.config.kl_loss_coeff:  # a weight given on resuming wins over the adapted one
            self._kl_weight.copy_(state["kl_weight"])
