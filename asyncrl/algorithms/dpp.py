"""Dynamic policy programming (Azar et al. 2012)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncrl.algorithms.common.q_learning import NOT_DISTRIBUTIONAL
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.spec import Unused
from asyncrl.config.fields import setting
from asyncrl.ops.q_targets import QTarget, Transition, pick, soft_maximum

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class DppSettings:
    """Dynamic policy programming (dpp)"""

    dpp_form: str = setting(
        "softmax",
        "The operator with which dpp takes a soft maximum over actions.",
        choices=("softmax", "logsumexp", "greedy"),
    )
    dpp_eta: float = setting(1.0, "Inverse temperature of dpp's soft maximum.", low=1e-6, high=1e6)


def dpp_target(t: Transition, settings: DppSettings) -> "Tensor":
    value, next_value = (soft_maximum(q, settings.dpp_form, settings.dpp_eta) for q in (t.values, t.next_values))
    return pick(t.values, t.action) + t.reward + t.discount * next_value - value


def _unused_when(settings: DppSettings) -> dict[str, Unused]:
    if settings.dpp_form == "greedy":
        return {"dpp_eta": Unused("the greedy form has no temperature", "Give another --dpp_form.")}
    return {}


SPECS = [
    DQN.derive(
        name="dpp",
        help="Dynamic policy programming, in three forms",
        own_settings=DppSettings,
        unused=NOT_DISTRIBUTIONAL | {"double_q": Unused("it takes a soft maximum, so it picks no next action")},
        unused_when=_unused_when,
        q_target=QTarget(dpp_target, values_from="target"),
    )
]
