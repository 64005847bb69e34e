"""What tells the replay algorithms apart: the action that they bootstrap from, and the target that they form."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.ops.q_learning import gap, pick, soft_maximum


class Step(NamedTuple):
    """All in the model's `RewardScaler`. `now` and `after` are the target network's values at s and at s'."""

    action: Tensor
    reward: Tensor
    discount: Tensor
    now: Tensor
    after: Tensor
    next_action: Tensor


def q_learning(s: Step, c: Config) -> Tensor:
    return s.reward + s.discount * pick(s.after, s.next_action)


def advantage_learning(s: Step, c: Config) -> Tensor:
    return q_learning(s, c) - c.gap_weight * gap(s.now, s.action)


def persistent_advantage_learning(s: Step, c: Config) -> Tensor:
    later = torch.where(s.discount > 0, gap(s.after, s.action), 0)  # after the end, every action is worth 0
    return q_learning(s, c) - c.gap_weight * torch.minimum(gap(s.now, s.action), later)


def dynamic_policy_programming(s: Step, c: Config) -> Tensor:
    now, after = (soft_maximum(values, c.dpp_form, c.dpp_eta) for values in (s.now, s.after))
    return pick(s.now, s.action) + s.reward + s.discount * after - now


def residual(s: Step, c: Config) -> Tensor:
    target = q_learning(s, c)
    return target.detach() + c.residual_grad_scale * (target - target.detach())


class Variant(NamedTuple):
    target: Callable[[Step, Config], Tensor] = q_learning
    reads_now: bool = False
    explores: bool = False
    """Its next action is epsilon-greedy."""
    has_target_network: bool = True


VARIANTS = {
    "al": Variant(advantage_learning, reads_now=True),
    "pal": Variant(persistent_advantage_learning, reads_now=True),
    "double_pal": Variant(persistent_advantage_learning, reads_now=True),
    "dpp": Variant(dynamic_policy_programming, reads_now=True),
    "sarsa": Variant(explores=True),
    "residual_dqn": Variant(residual, has_target_network=False),
}
