"""Munchausen DQN (Vieillard et al. 2020): a soft Q target, with the scaled log-policy added to the reward."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.spec import Unused
from asyncrl.config.fields import setting
from asyncrl.ops.q_targets import QTarget, Transition, pick, soft_maximum

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class MunchausenSettings:
    """Munchausen's target (munchausen and btr)"""

    munchausen_tau: float = setting(0.03, "Temperature of Munchausen DQN's softmax policy.", low=1e-6, high=1e6)
    munchausen_alpha: float = setting(
        0.9, "Weight of the log-policy term that Munchausen DQN adds to the reward.", low=0, high=1
    )
    munchausen_clip: float = setting(
        -1.0, "Lower bound on Munchausen DQN's log-policy term, which is tau times the log-probability.", high=0
    )


def munchausen_target(t: Transition, settings: MunchausenSettings) -> "Tensor":
    """With pi = softmax(Q / tau), tau log pi(a|s) is Q(s, a) - V(s), where V is tau logsumexp(Q / tau).

    The paper's sum over a' of pi(a'|s') (Q(s', a') - tau log pi(a'|s')) is therefore V(s').
    """
    value, next_value = (soft_maximum(q, "logsumexp", 1 / settings.munchausen_tau) for q in (t.values, t.next_values))
    log_policy = (pick(t.values, t.action) - value).clamp(settings.munchausen_clip, 0)
    return t.reward + settings.munchausen_alpha * log_policy + t.discount * next_value


def softmax_policy(values: "Tensor", settings: MunchausenSettings) -> "Tensor":
    return (values / settings.munchausen_tau).softmax(-1)


_NO_ATOMS = {"distributional": Unused("its target is not defined on C51's atoms", "Give --distributional iqn or none.")}

MUNCHAUSEN = DQN.derive(
    name="munchausen",
    help="Munchausen DQN: a soft target, with the scaled log-policy added to the reward",
    own_settings=MunchausenSettings,
    unused={"double_q": Unused("it takes a soft maximum, so it picks no next action")},
    unused_when=lambda config: _NO_ATOMS if config.distributional == "c51" else {},
    # Its target widens the gaps between actions until noise cannot bridge them, and an early choice would stay.
    noise_replaces_epsilon=False,
    q_target=QTarget(munchausen_target, values_from="target", next_policy=softmax_policy),
)
SPECS = [MUNCHAUSEN]
