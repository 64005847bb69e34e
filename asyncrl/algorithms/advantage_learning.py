"""Advantage learning and its persistent form (Bellemare et al. 2016), which widen the gaps between action values."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncrl.algorithms.common.q_learning import NOT_DISTRIBUTIONAL
from asyncrl.algorithms.dqn import DOUBLE_DQN, DQN
from asyncrl.config.fields import setting
from asyncrl.ops.q_targets import QTarget, Transition, action_gap, td_target

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class AdvantageLearningSettings:
    """Advantage learning (al, pal, double_pal)"""

    gap_weight: float = setting(
        0.9, "Weight of the action gap in advantage learning's target (alpha).", low=0, high=0.999999
    )


def al_target(t: Transition, settings: AdvantageLearningSettings) -> "Tensor":
    return td_target(t) - settings.gap_weight * action_gap(t.values, t.action)


def pal_target(t: Transition, settings: AdvantageLearningSettings) -> "Tensor":
    next_gap = action_gap(t.next_values, t.action).where(t.discount > 0, 0)  # after the end, every action is worth 0
    return td_target(t) - settings.gap_weight * action_gap(t.values, t.action).minimum(next_gap)


_AL = DQN.derive(
    name="al",
    help="Advantage learning: DQN with wider gaps between actions",
    own_settings=AdvantageLearningSettings,
    unused=NOT_DISTRIBUTIONAL,
    q_target=QTarget(al_target, values_from="target"),
)
_PAL = _AL.derive(name="pal", help="Persistent advantage learning", q_target=QTarget(pal_target, values_from="target"))
_DOUBLE_PAL = _PAL.derive(
    name="double_pal",
    help="PAL with the double target",
    defining_settings=DOUBLE_DQN.defining_settings,
    defaults=DOUBLE_DQN.defaults,
)
SPECS = [_AL, _PAL, _DOUBLE_PAL]
