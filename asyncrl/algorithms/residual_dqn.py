"""Residual gradient Q-learning (Baird 1995): the gradient also flows through the target."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncrl.algorithms.common.q_learning import NO_TARGET_NETWORK, NOT_DISTRIBUTIONAL
from asyncrl.algorithms.dqn import DQN
from asyncrl.config.fields import setting
from asyncrl.ops.q_targets import QTarget, Transition, td_target

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ResidualSettings:
    """Residual gradients (residual_dqn)"""

    residual_grad_scale: float = setting(1.0, "Scale of the gradient that flows through residual_dqn's target.", low=0)


def residual_target(t: Transition, settings: ResidualSettings) -> "Tensor":
    target = td_target(t)
    return target.detach() + settings.residual_grad_scale * (target - target.detach())


SPECS = [
    DQN.derive(
        name="residual_dqn",
        help="DQN with no target network, whose gradient also flows through the target",
        own_settings=ResidualSettings,
        unused=NOT_DISTRIBUTIONAL | NO_TARGET_NETWORK | {"double_q": NO_TARGET_NETWORK["target_update_every"]},
        target_network=False,
        q_target=QTarget(residual_target),
    )
]
