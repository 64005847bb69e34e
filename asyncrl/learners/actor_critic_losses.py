"""The actor-critics' loss terms and diagnostics."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.spaces import MASK
from asyncrl.learners.actor_critic_targets import PolicyUpdate
from asyncrl.learners.recipe import FinishedUpdate, Loss, Metrics, Stateful
from asyncrl.ops import losses
from asyncrl.ops.statistics import explained_variance

_MAX_SYMMETRIC_KL = 30.0


def policy_gradient(update: PolicyUpdate) -> Loss:
    loss = update.mean(losses.policy_gradient(update.outputs.log_prob, update.targets["advantages"]))
    return Loss(loss, {"policy_loss": loss})


def clipped_surrogate(update: PolicyUpdate, ratio: Tensor, low: float, high: float) -> Loss:
    """PPO's policy loss, for a probability ratio and its bounds."""
    terms = losses.clipped_terms(ratio, update.targets["advantages"], low, high)
    means = {name: update.mean(x) for name, x in terms.items()}
    return Loss(means["policy_loss"], means)


def value_loss(update: PolicyUpdate) -> Loss:
    c, normalize, length = update.config, update.model.returns, len(update.valid)
    targets, old_values = normalize(update.targets["returns"]), normalize(update.batch.steps["value"])
    errors = losses.value_loss(update.outputs.normalized_values[:length], targets, old_values, c.ppo_clip_value)
    metrics = {"value_loss": update.mean(errors), "value_mean": update.mean(update.outputs.values[:length])}
    return Loss(c.value_loss_coeff * metrics["value_loss"], metrics)


def exploration_loss(update: PolicyUpdate) -> Loss:
    c, policy = update.config, update.outputs.policy
    entropy = update.mean(policy.entropy())
    if c.exploration_loss == "entropy":
        loss = -entropy
    else:
        loss = update.mean(policy.symmetric_kl_from_uniform()).clamp(max=_MAX_SYMMETRIC_KL)
    return Loss(c.exploration_loss_coeff * loss, {"entropy": entropy})


def kl_to_behaviour_policy(update: PolicyUpdate) -> Tensor:
    steps = update.batch.steps
    return update.outputs.policy.kl(update.model.distribution(steps["distribution"], steps.get(MASK)))


class KlPenalty(Stateful):
    """Measures a KL divergence. With `use_kl_loss` it is also a loss term, whose weight adapts towards `kl_target`."""

    def __init__(self, config: Config, device: torch.device, kl: Callable[[PolicyUpdate], Tensor]) -> None:
        self._kl, self._initial_weight = kl, config.kl_loss_coeff
        self._weight = torch.tensor(config.kl_loss_coeff, device=device)

    def loss(self, update: PolicyUpdate) -> Loss:
        kl = update.mean(self._kl(update))
        return Loss(self._weight * kl if update.config.use_kl_loss else None, {"kl": kl})

    def diagnostics(self, update: PolicyUpdate) -> Metrics:
        return {"kl_weight": self._weight} if update.config.use_kl_loss else {}

    def adapt(self, update: FinishedUpdate) -> None:
        """Just before each refresh of the target network, when the KL from it is at its largest."""
        c = update.config
        if c.use_kl_loss and c.kl_target and update.updates % c.target_update_every == 0:
            self._weight.copy_(losses.adapt_kl_weight(self._weight, update.metrics["kl"], c.kl_target))

    def state_dict(self) -> dict[str, Any]:
        return {"kl_weight": self._weight, "kl_loss_coeff": self._initial_weight}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["kl_loss_coeff"] == self._initial_weight:  # a weight given on resuming wins over the adapted one
            self._weight.copy_(state["kl_weight"])


def diagnostics(update: PolicyUpdate) -> Metrics:
    steps, values = update.batch.steps, update.outputs.values[: len(update.valid)]
    collected, lag = steps["valid"].sum().clamp(min=1), update.version - steps["policy_version"]
    all_reduce = update.communicator.all_reduce
    return {
        "explained_variance": explained_variance(values, update.targets["returns"], update.valid, all_reduce),
        "policy_lag_mean": torch.where(steps["valid"], lag, 0).sum() / collected,
        "stale_fraction": (steps["valid"] & ~update.valid).sum() / collected,
    }
