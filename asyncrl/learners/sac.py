"""Soft actor-critic's update (Haarnoja et al. 2018). docs/sac.md has the formulas."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import FieldSpec
from asyncrl.learners.base import in_reward_units
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batch import Batch
from asyncrl.learners.noise import Noise
from asyncrl.learners.policy_lag import PolicyLag
from asyncrl.learners.recipe import Loss, Recipe, Stateful, Update
from asyncrl.learners.replay_algorithm import InputStatistics, ReplayAlgorithm
from asyncrl.learners.replay_features import at_timesteps, later_features, trained_features
from asyncrl.learners.target_network import REFRESH
from asyncrl.models.encoders import Timesteps
from asyncrl.models.sac_network import SacNetwork
from asyncrl.ops import q_learning as ops


class SacOutputs(NamedTuple):
    """On the T steps that train."""

    features: Tensor
    state: Tensor
    """After the last of them."""
    critics: Tensor
    """[2, T, B, N], for the actions taken."""


SacUpdate = Update[SacNetwork, SacOutputs]


class Sac(ReplayAlgorithm[SacNetwork]):
    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__(config, spaces)
        if not all(bounds.bounded.all() for bounds in spaces.bounds.values()):
            raise SettingsError(
                f"{config.algo} spreads its actions between their bounds, and {spaces.action_space} lacks some. "
                "Give the action space finite bounds, or use --algo appo."
            )

    def build_model(self) -> SacNetwork:
        return SacNetwork(self.spaces, self.config)

    def recipe(self, model: SacNetwork, communicator: Communicator) -> Recipe[SacNetwork, SacOutputs]:
        statistics, noise = InputStatistics(model, communicator), Noise(self.config, model.device)
        source, target = self.replay_source(model), TargetCritics(model)
        return Recipe(
            before_update=[statistics.sync_ranks],
            source=source,
            transforms=[target.follow],
            forward=_forward,
            targets=[lambda update: target.fill_target(update, noise.generator)],
            losses=[_critic_loss, lambda update: _actor_loss(update, noise.generator)],
            diagnostics=[lambda update: {"alpha": update.model.log_alpha.detach().exp()}],
            after_update=[source.update_priorities],
            stateful_parts=[statistics, noise, target, PolicyLag()],
        )

    def fields(self, model: SacNetwork) -> dict[str, FieldSpec]:
        return {}

    def act(
        self, model: SacNetwork, timesteps: Timesteps, state: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        features, state = model(timesteps, state)
        policy = model.policy(features)
        return {"action": policy.mode() if generator is None else policy.sample(generator)[0]}, state

    def value(self, model: SacNetwork, timesteps: Timesteps, state: Tensor) -> Tensor:
        return in_reward_units(model, model.state_values(model(timesteps, state)[0]), timesteps)

    def outputs(self, model: SacNetwork, timesteps: Timesteps, state: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        features, state = model(timesteps, state)
        policy = model.policy(features)
        value = in_reward_units(model, model.state_values(features, policy), timesteps)
        return {"action": policy.mode(), "mean": policy.mean, "stddev": policy.log_std.exp(), "value": value}, state

    def evaluate_actions(self, model: SacNetwork, timesteps: Timesteps, state: Tensor) -> dict[str, Tensor]:
        features, action = model(timesteps, state)[0], timesteps["action"]
        policy = model.policy(features)
        return {
            "log_prob": policy.log_prob(action),
            "q": model.inputs.rewards.denormalize(model.critics.lower_value(features, action)),
            "value": model.inputs.rewards.denormalize(model.state_values(features, policy)),
        }


class TargetCritics(Stateful):
    """A moving average of the critics. It reads the online tower's features, as in DrQ-v2 (Yarats et al. 2022)."""

    def __init__(self, model: SacNetwork) -> None:
        self.critics = copy.deepcopy(model.critics).requires_grad_(False)

    def schedule(self, batch: Batch, updates: int, config: Config) -> list[str]:
        """The first update makes a whole copy, since a rank gets rank 0's weights only after this is built."""
        return [] if updates else [REFRESH]

    @torch.no_grad()
    def follow(self, update: SacUpdate) -> None:
        tau = 1.0 if REFRESH in update.events else update.config.tau
        for target, online in zip(self.critics.parameters(), update.model.critics.parameters(), strict=True):
            target.lerp_(online, tau)

    @torch.no_grad()
    def fill_target(self, update: SacUpdate, generator: torch.Generator | None) -> None:
        """Fill in the target `q`, which is [T, B, N]."""
        model, steps, outputs, atoms = update.model, update.batch.steps, update.outputs, self.critics.atoms
        features = at_timesteps(torch.cat((outputs.features, later_features(update, outputs.state))), steps["next"])
        action, log_prob = model.policy(features).sample(generator)
        twins = self.critics(features, action)
        first_is_lower = torch.le(*self.critics.values(twins))
        lower = torch.where(first_is_lower.unsqueeze(-1), twins[0], twins[1])
        discount = steps["discount"].float()
        reward = model.inputs.rewards(steps["reward"], steps["discount"]) - discount * model.log_alpha.exp() * log_prob
        targets = torch.addcmul(reward.unsqueeze(-1), discount.unsqueeze(-1), lower if atoms is None else atoms)
        update.targets["q"] = targets if atoms is None else ops.project(targets, lower.softmax(-1), atoms)

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.critics.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.critics.load_state_dict(state["target"])


def _forward(update: SacUpdate) -> SacOutputs:
    features, state = trained_features(update)
    return SacOutputs(features, state, update.model.critics(features, update.batch.steps["action"]))


def _critic_loss(update: SacUpdate) -> Loss:
    c, model, outputs, targets = update.config, update.model, update.outputs.critics, update.targets["q"]
    if (atoms := model.critics.atoms) is None:
        losses, values = ops.td_loss(outputs, targets, huber=0).squeeze(-1).sum(0), outputs[0].detach().squeeze(-1)
        errors = (outputs - targets).detach().abs().squeeze(-1).mean(0)
    else:
        log_p = outputs.log_softmax(-1)
        losses, values = -(targets * log_p).sum(-1).sum(0), (log_p[0].detach().exp() * atoms).sum(-1)
        errors = losses.detach()
    loss = update.mean(losses * update.batch.steps["weight"])
    metrics = {"critic_loss": loss, "value_mean": update.mean(model.inputs.rewards.denormalize(values))}
    priorities = ops.sequence_priority(errors, update.valid, c.priority_max_share) if c.prioritized else None
    return Loss(loss, metrics, priorities)


def _actor_loss(update: SacUpdate, generator: torch.Generator | None) -> Loss:
    """The actor's loss and alpha's."""
    c, model = update.config, update.model
    features, valid = (x[:, :: c.actor_batch_stride] for x in (update.outputs.features.detach(), update.valid))
    weights = valid / update.communicator.all_reduce(valid.sum()).clamp(min=1)
    action, log_prob = model.policy(features).sample(generator)
    with model.critics.frozen():
        values = model.critics.lower_value(features, action)
    loss = ((model.log_alpha.detach().exp() * log_prob - values) * weights).sum()
    entropy = -(log_prob.detach() * weights).sum()
    excess_entropy = entropy - c.target_entropy_per_action * action.shape[-1] * weights.sum()
    return Loss(loss + model.log_alpha * excess_entropy, {"policy_loss": loss, "entropy": entropy})
