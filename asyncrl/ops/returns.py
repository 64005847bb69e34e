"""Value targets and advantages.

`values` is [T+1, B] and everything else is [T, B]. `discounts` is gamma, or 0 where the step terminated.
An invalid timestep gets no advantage and stops the trace, while the step before it still bootstraps from
its value. That is the whole treatment of time limits. No result carries a gradient.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from asyncrl.ops.statistics import AllReduce


def discounts(steps: Mapping[str, Tensor], gamma: float) -> Tensor:
    """gamma for each step, and 0 where the episode terminated, in the precision of the rewards."""
    return gamma * (~steps["terminated"]).to(steps["reward"].dtype)


@torch.no_grad()
def gae(values: Tensor, rewards: Tensor, discounts: Tensor, valid: Tensor, lam: float) -> tuple[Tensor, Tensor]:
    """Value targets and advantages by generalised advantage estimation (Schulman et al. 2016)."""
    deltas = rewards + discounts * values[1:] - values[:-1]
    advantages = _discounted_sums(deltas * valid, lam * discounts * valid)[:-1]
    return values[:-1] + advantages, advantages


@torch.no_grad()
def vtrace(
    values: Tensor, rewards: Tensor, discounts: Tensor, valid: Tensor, lam: float, log_ratios: Tensor
) -> tuple[Tensor, Tensor]:
    """Value targets and policy-gradient advantages by V-trace (Espeholt et al. 2018), with rho-bar = c-bar = 1.

    `log_ratios` is the log-probability of each action under the target policy, minus that under the behaviour policy.
    """
    weights = log_ratios.clamp(max=0).exp() * valid
    deltas = rewards + discounts * values[1:] - values[:-1]
    corrections = _discounted_sums(weights * deltas, lam * discounts * weights)
    advantages = weights * (deltas + lam * discounts * corrections[1:])
    return values[:-1] + corrections[:-1], advantages


def constant_value(rewards: Tensor, discounts: Tensor, valid: Tensor, all_reduce: AllReduce) -> Tensor:
    """The constant value function under which the TD errors sum to 0, or 0 if every discount is 1."""
    reward, decay = all_reduce(torch.where(valid, torch.stack((rewards, 1 - discounts)), 0).sum((1, 2)))
    return torch.where(decay > 0, reward / decay, 0)


def _discounted_sums(terms: Tensor, decays: Tensor) -> Tensor:
    """[T+1, B] with sum[t] = terms[t] + decays[t] * sum[t+1], and sum[T] = 0."""
    sums = [torch.zeros_like(terms[0])]
    for term, decay in zip(terms.unbind()[::-1], decays.unbind()[::-1], strict=True):
        sums.append(torch.addcmul(term, decay, sums[-1]))
    return torch.stack(sums[::-1])
