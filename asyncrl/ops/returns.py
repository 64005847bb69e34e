"""Value targets and advantages.

`values` is [T+1, B] and everything else is [T, B]. `discounts` is gamma, or 0 where the step terminated.
A row that is not `valid` gets no advantage and stops the trace, while the step before it still bootstraps from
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
    """Value targets and policy-gradient advantages by V-trace (Espeholt et al. 2018), with every bar at 1.

    `log_ratios` is the log-probability of each action under the policy being valued, less that under the
    policy that acted.
    """
    weights = log_ratios.clamp(max=0).exp() * valid
    deltas = rewards + discounts * values[1:] - values[:-1]
    corrections = _discounted_sums(weights * deltas, lam * discounts * weights)
    advantages = weights * (deltas + lam * discounts * corrections[1:])
    return values[:-1] + corrections[:-1], advantages


def constant_value(rewards: Tensor, discounts: Tensor, valid: Tensor, total: AllReduce) -> Tensor:
    """The one value for all states at which the TD errors sum to 0. It is 0 if nothing is discounted or ends."""
    reward, decay = total(torch.where(valid, torch.stack((rewards, 1 - discounts)), 0).sum((1, 2)))
    return torch.where(decay > 0, reward / decay, 0)


def _discounted_sums(terms: Tensor, decays: Tensor) -> Tensor:
    """[T+1, B] with sum[t] = terms[t] + decays[t] * sum[t+1], and sum[T] = 0."""
    sums = [torch.zeros_like(terms[0])]
    for term, decay in zip(terms.unbind()[::-1], decays.unbind()[::-1], strict=True):
        sums.append(torch.addcmul(term, decay, sums[-1]))
    return torch.stack(sums[::-1])
