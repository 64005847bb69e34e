"""The defaults of a new run in a zero-sum turn-based game."""

from collections.abc import Mapping
from typing import Any

from asyncrl.algorithms.registry import requested_spec
from asyncrl.config.fields import defaults
from asyncrl.config.policy_settings import default_policy_count
from asyncrl.config.settings import Config

SOURCE = "rule: the game is zero-sum"
# A policy that plays itself always scores 0.
_EVALUATION = {"eval_every_steps": 100_000, "eval_opponent": "random", "eval_episodes": 200, "eval_deterministic": True}
# With little entropy, both sides repeat a few lines of play, and lose to any opponent that leaves them.
# The opponent's exploration makes long returns noisy, so advantages rely more on the critic.
_ACTOR_CRITIC = {"exploration_loss_coeff": 0.15, "gae_lambda": 0.5, "center_advantages": False}


def zero_sum_defaults(fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Values for settings that are not in `fixed`."""
    settings, values = defaults(Config) | dict(fixed), dict[str, Any]()
    if fixed.get("num_policies", default_policy_count(settings)) == 1 and fixed.get("eval_every_steps", True):
        values |= _EVALUATION
    is_actor_critic = requested_spec(fixed).objective == "actor_critic"
    if is_actor_critic and not settings["preset"] and settings["exploration_loss"] == "entropy":
        values |= _ACTOR_CRITIC
    return {name: value for name, value in values.items() if name not in fixed}
