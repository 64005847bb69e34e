"""The forward pass, target and loss of a batch from the replay. docs/q-learning.md has the formulas."""

from typing import NamedTuple

import torch
from torch import Tensor

from asyncrl.core.spaces import MASK
from asyncrl.core.trajectory import ENV
from asyncrl.learners.q_learning import epsilon_of
from asyncrl.learners.recipe import Loss, Update
from asyncrl.learners.replay_features import at_timesteps, between, later_features, trained_features
from asyncrl.models.q_network import Prediction, QNetwork
from asyncrl.ops import q_learning as ops
from asyncrl.ops.q_targets import Transition


class QOutputs(NamedTuple):
    """The online network on the T steps that train."""

    features: Tensor
    state: Tensor
    """After the last of them."""
    prediction: Prediction
    action: Tensor
    """The actions taken, as indices of joint actions."""


QUpdate = Update[QNetwork, QOutputs]


def forward(update: QUpdate, generator: torch.Generator | None) -> QOutputs:
    model, batch, (features, state) = update.model, update.batch, trained_features(update)
    return QOutputs(features, state, model.predict(features, generator), model.actions.join(batch.steps["action"]))


def fill_td_target(update: QUpdate, target_network: QNetwork | None, generator: torch.Generator | None) -> None:
    """Fill in the target `q`. Without a target network it comes from the online one, and has a gradient."""
    with torch.set_grad_enabled(target_network is None):
        update.targets["q"] = _target(update, target_network, generator)


def td_loss(update: QUpdate) -> Loss:
    c, valid = update.config, update.valid
    losses, errors, values = _step_losses(update)
    weights = valid / update.valid_count.clamp(min=1)
    metrics = {"value_mean": (update.model.inputs.rewards.denormalize(values) * weights).sum()}
    if not c.distributional:
        metrics["td_error"] = (errors.abs() * weights).sum()
    priorities = ops.sequence_priority(errors, valid, c.priority_max_share) if c.prioritized else None
    return Loss((losses * weights * update.batch.steps["weight"]).sum(), metrics, priorities)


def _target(update: QUpdate, target_network: QNetwork | None, generator: torch.Generator | None) -> Tensor:
    """[T, B, N]: what the prediction for the action taken should be. N counts atoms or quantiles, or is 1."""
    c, model, batch, outputs = update.config, update.model, update.batch, update.outputs
    steps, rule, length = batch.steps, c.spec.q_target, len(update.valid)
    next_index = steps["next"]  # of the timestep to bootstrap from, counted from the end of the burn-in
    masks = batch.timesteps[MASK][c.burn_in :] if MASK in batch.timesteps else None
    next_mask = None if masks is None else at_timesteps(masks, next_index)

    def q_values(network: QNetwork, features: Tensor, mask: Tensor | None) -> Tensor:
        return network.values(network.predict(features, generator), mask)

    online_features = outputs.features
    if c.double_q or target_network is None:
        online_features = torch.cat((outputs.features, later_features(update, outputs.state)))
    skipped = 0
    if target_network is None:
        target_network, features = model, online_features
    else:
        if not (c.use_rnn or rule.values_from == "target"):  # nothing reads timestep 0
            skipped = 1
        target_network.draw_noise(generator)
        features = target_network(between(batch.timesteps, skipped, None), batch.state)[0][c.burn_in :]
    next_features = at_timesteps(features, (next_index - skipped).clamp(min=0))
    prediction = target_network.predict(next_features, generator)
    next_values = selection_values = target_network.values(prediction, next_mask)
    if c.double_q:
        selection_values = q_values(model, at_timesteps(online_features, next_index), next_mask)
    elif c.distributional == "iqn" and not rule.next_policy:  # on one draw, its noise would bias the target upwards
        selection_values = q_values(target_network, next_features, next_mask)
    if rule.epsilon_greedy:
        next_action = ops.epsilon_greedy(selection_values, epsilon_of(c, model, steps[ENV]), generator)
    else:
        next_action = selection_values.argmax(-1)

    reward, discount = model.inputs.rewards(steps["reward"], steps["discount"]), steps["discount"].float()
    if c.distributional == "c51":
        shifted_atoms = torch.addcmul(reward[..., None], discount[..., None], model.atoms)
        return ops.project(shifted_atoms, prediction.for_actions(next_action).softmax(-1), model.atoms)
    values, mask = next_values, None if masks is None else masks[:length]
    if rule.values_from == "target":
        values = q_values(target_network, features[:length], mask)
    elif rule.values_from == "online":
        values = model.values(outputs.prediction, mask)
    targets = rule.compute(Transition(outputs.action, reward, discount, values, next_values, next_action), c)
    targets = torch.where(update.valid, targets, 0).unsqueeze(-1)  # padding has no legal action
    if c.distributional == "iqn":  # the rule has given the targets' mean, and the next quantiles give their spread
        if rule.next_policy:
            quantiles = (model.unscale(prediction.outputs) * rule.next_policy(next_values, c).unsqueeze(-2)).sum(-1)
        else:
            quantiles = model.unscale(prediction.for_actions(next_action))
        targets = torch.addcmul(targets, discount[..., None], quantiles - quantiles.mean(-1, keepdim=True))
    return model.rescale(targets)


def _step_losses(update: QUpdate) -> tuple[Tensor, Tensor, Tensor]:
    """For each step: its loss, the error that sets its priority, and its value in the `RewardScaler`'s units."""
    c, model, prediction, targets = update.config, update.model, update.outputs.prediction, update.targets["q"]
    predicted = prediction.for_actions(update.outputs.action)
    if c.distributional == "c51":
        log_p = predicted.log_softmax(-1)
        losses = -(targets * log_p).sum(-1)
        return losses, losses.detach(), log_p.detach().exp() @ model.atoms
    values = model.unscale(predicted.detach()).mean(-1)
    if prediction.levels is not None:
        losses = ops.quantile_loss(predicted, prediction.levels, targets, c.huber_delta)
        return losses, losses.detach(), values
    predicted, targets = predicted.squeeze(-1), targets.squeeze(-1)
    return ops.td_loss(predicted, targets, c.huber_delta), (targets - predicted).detach(), values
