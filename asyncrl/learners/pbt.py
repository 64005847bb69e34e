"""The rules of population-based training (Jaderberg et al. 2017), as pure functions."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asyncrl.config.policy_settings import PbtSettings
from asyncrl.config.settings import Config

_MIN_GAP = 1e-6
_HORIZON_FACTORS = 1.01, 1.2
_PERIODS_IN_A_RUN, _LONGEST_PERIOD = 40, 5_000_000


class Selection(NamedTuple):
    donor: int | None
    mutates: bool


def mutable_settings(c: Config) -> list[str]:
    names = ["learning_rate", "max_grad_norm"]
    if c.spec.objective == "actor_critic":
        names += ["exploration_loss_coeff", "value_loss_coeff", "ppo_clip_value"]
        if c.pbt_optimize_gamma:
            names.append("gamma")
        if "ppo_clip_ratio" in c.spec.settings_read:
            names.append("ppo_clip_ratio")
    return names


def round_at(c: Config, frames: int, fraction_done: float) -> int:
    """How many periods are over."""
    if c.pbt_period_env_steps:
        return frames // c.pbt_period_env_steps
    return max(frames // _LONGEST_PERIOD, int(_PERIODS_IN_A_RUN * fraction_done))


def select(scores: Sequence[float], policy: int, s: PbtSettings, random: np.random.Generator) -> Selection:
    """Truncation selection: the top stay as they are, and the bottom copy one. Policy 0 never mutates."""
    order = sorted(range(len(scores)), key=lambda p: -scores[p])
    count = min(math.ceil(s.pbt_replace_fraction * len(order)), len(order) // 2)
    if policy in order[:count]:
        return Selection(None, False)
    donor = order[int(random.integers(count))]
    behind = scores[donor] - scores[policy] > max(_MIN_GAP, s.pbt_replace_reward_gap * abs(scores[donor]))
    return Selection(donor if behind and policy in order[-count:] else None, policy != 0)


def mutate(
    values: Mapping[str, float], defaults: Mapping[str, float], s: PbtSettings, random: np.random.Generator
) -> dict[str, float]:
    mutated = dict(values)
    for name, value in values.items():
        if random.random() >= s.pbt_mutation_rate:
            continue
        sign = 1 if random.random() < 0.5 else -1
        if random.random() < s.pbt_reset_rate:
            mutated[name] = defaults[name]
        elif name == "gamma":
            mutated[name] = max(1 - (1 - value) * random.uniform(*_HORIZON_FACTORS) ** sign, 0.0)
        else:
            mutated[name] = value * random.uniform(s.pbt_perturb_min, s.pbt_perturb_max) ** sign
    return mutated
