"""The actor-critics' stages before the loss: transforms, the forward pass, and the returns and advantages."""

from dataclasses import dataclass

import torch
from torch import Tensor

from asyncrl.core.spaces import MASK
from asyncrl.learners.recipe import Update
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.distributions import Distribution
from asyncrl.ops.returns import constant_value, discounts, gae, vtrace
from asyncrl.ops.statistics import masked_moments, standardize


@dataclass
class PolicyOutputs:
    """The policy covers the T steps. The features and values also cover any bootstrap timestep after them."""

    distribution_params: Tensor
    """The logits, then the means and log standard deviations."""
    policy: Distribution
    log_prob: Tensor
    """Of the actions taken."""
    critic_features: Tensor
    normalized_values: Tensor
    """As the value head predicts them."""
    values: Tensor
    """In the units of the reward, with no gradient."""


PolicyUpdate = Update[ActorCritic, PolicyOutputs]


def mask_stale_steps(update: PolicyUpdate) -> None:
    version = update.batch.steps["policy_version"]
    if update.config.async_rl:
        update.valid = update.valid & (update.version - version < update.config.max_policy_lag)
    if update.oldest_version:
        update.valid = update.valid & (version >= update.oldest_version)


def update_input_statistics(update: PolicyUpdate) -> None:
    """On the first use of a batch."""
    if update.batch.first_use:
        steps = update.batch.steps
        initialize_values(update)
        update.model.inputs.update_statistics(steps, steps["valid"], update.communicator.all_reduce)


def forward(update: PolicyUpdate) -> PolicyOutputs:
    model, batch = update.model, update.batch
    parameters, features, _ = model.policy_and_features(batch.timesteps, batch.state)
    values = model.values(features)
    parameters = parameters[: len(update.valid)]
    policy = model.distribution(parameters, batch.steps.get(MASK))
    log_prob = policy.log_prob(batch.steps["action"])
    return PolicyOutputs(parameters, policy, log_prob, features, values, model.denormalize(values.detach()))


def compute_returns(update: PolicyUpdate, values: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
    """`returns` and `advantages` from [T + 1, B] values. V-trace corrects towards the policy that has `log_prob`."""
    c, steps = update.config, update.batch.steps
    arguments = values, steps["reward"], discounts(steps, c.gamma), update.valid, c.gae_lambda
    returns, advantages = vtrace(*arguments, log_prob - steps["log_prob"]) if c.with_vtrace else gae(*arguments)
    return {"returns": returns, "advantages": advantages}


def returns_of_live_policy(update: PolicyUpdate) -> None:
    update.targets |= compute_returns(update, update.outputs.values, update.outputs.log_prob)


def returns_of_behaviour_policy(update: PolicyUpdate, bootstrap_values: Tensor) -> dict[str, Tensor]:
    """From the values that were recorded when acting. The last timestep has none, so it takes `bootstrap_values`."""
    steps, statistics = update.batch.steps, update.model.returns
    values = steps["value"]
    if statistics.enabled:  # weights from before `initialize_values` recorded 0
        values = torch.where(values == 0, statistics.mean.to(values.dtype), values)
    return compute_returns(update, torch.cat((values, bootstrap_values)), steps["log_prob"])


def update_return_statistics(update: PolicyUpdate) -> None:
    """On the first use of a batch."""
    if update.batch.first_use and update.model.returns.enabled:
        pop_art(update, update.targets["returns"])
        update.outputs.normalized_values = update.model.values(update.outputs.critic_features)


def normalize_advantages(update: PolicyUpdate) -> None:
    advantages = update.model.returns.scale_down(update.targets["advantages"])
    if update.config.normalize_advantages:
        advantages = standardize(advantages, update.valid, update.communicator.all_reduce)
    elif update.config.center_advantages:
        advantages = advantages - masked_moments(advantages, update.valid, update.communicator.all_reduce)[1]
    update.targets["advantages"] = advantages


def clear_initial_variance(model: ActorCritic) -> None:
    """Until the returns have statistics, make every value equal to their mean."""
    if model.returns.enabled:
        model.returns.variance.mul_(model.returns.count > 0)


def initialize_values(update: PolicyUpdate) -> None:
    """Until the returns have statistics, set their mean to the constant value that fits the batch best.

    Values that started from any other size would stay in the all-time statistics, and drown small rewards.
    """
    if (statistics := update.model.returns).enabled:
        steps, all_reduce = update.batch.steps, update.communicator.all_reduce
        value = constant_value(steps["reward"], discounts(steps, update.config.gamma), steps["valid"], all_reduce)
        statistics.mean.copy_(torch.where(statistics.count == 0, value, statistics.mean))


def pop_art(update: PolicyUpdate, returns: Tensor) -> None:
    """Update the returns' statistics, and rescale the value head so that no value changes (van Hasselt et al. 2016).

    Otherwise every value would move with the mean. The next targets would move with them and move the mean again,
    and where no episode terminates, only the discount would damp that loop.
    """
    statistics, head, communicator = update.model.returns, update.model.value_head, update.communicator
    mean, std = statistics.mean.clone(), statistics.variance.sqrt()
    statistics.update(returns, update.valid, communicator.all_reduce)
    inverse_std = statistics.inverse_std
    has_variance = std * inverse_std > 0
    factor = torch.where(has_variance, std * inverse_std, 1).float()
    offset = torch.where(has_variance, (mean - statistics.mean) * inverse_std, 0).float()
    communicator.scale_and_shift(head.weight, factor)
    communicator.scale_and_shift(head.bias, factor, offset)
