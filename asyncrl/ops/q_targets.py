"""The building blocks of a Q-learning target. Actions are the last dimension, and the leading ones are arbitrary.

Algorithm specs use this module, so it calls only methods of tensors and does not import torch.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Transition(NamedTuple):
    """An n-step transition from s to s'. Rewards and values are in the units of the model's `RewardScaler`."""

    action: "Tensor"
    reward: "Tensor"
    """The discounted sum over the n steps."""
    discount: "Tensor"
    """gamma to the power n, or 0 if the episode terminated."""
    values: "Tensor"
    """Q(s, .) of the network that `QTarget.values_from` names. An illegal action has a very low value."""
    next_values: "Tensor"
    """The target network's Q(s', .)."""
    next_action: "Tensor"
    """The action to bootstrap from."""


def pick(values: "Tensor", actions: "Tensor") -> "Tensor":
    """The value of each given action."""
    return values.gather(-1, actions.unsqueeze(-1)).squeeze(-1)


def action_gap(values: "Tensor", actions: "Tensor") -> "Tensor":
    """How far an action's value is below the best (Bellemare et al. 2016)."""
    return values.amax(-1) - pick(values, actions)


def soft_maximum(values: "Tensor", form: str, eta: float) -> "Tensor":
    """The Boltzmann mean (`softmax`), the log-sum-exp or the plain maximum, at inverse temperature `eta`."""
    if form == "softmax":
        return ((eta * values).softmax(-1) * values).sum(-1)
    return (eta * values).logsumexp(-1) / eta if form == "logsumexp" else values.amax(-1)


def td_target(t: Transition, settings: Any = None) -> "Tensor":
    """r + discount Q'(s', a')."""
    return t.reward + t.discount * pick(t.next_values, t.next_action)


class QTarget(NamedTuple):
    """How a replay algorithm forms its target."""

    compute: Callable[[Transition, Any], "Tensor"] = td_target
    """Called with a batch of transitions and the run's `Config`."""
    values_from: Literal["target", "online"] | None = None
    """The network that gives `Transition.values`, if `compute` reads them. The target's cost one more pass."""
    epsilon_greedy: bool = False
    """Whether `next_action` is epsilon-greedy, instead of greedy."""
    next_policy: Callable[["Tensor", Any], "Tensor"] | None = None
    """For a target that averages over the next actions: their probabilities, from `next_values` and the `Config`."""
