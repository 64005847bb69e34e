"""The rules by which defaults follow a run's budget and the cost of its env. docs/budget.md explains them.

They only ever make a table's batches smaller and its reuse higher, so a table holds the values for a long run.
"""

import math
from typing import NamedTuple

from asyncrl.config.context import EnvCosts, Hardware
from asyncrl.config.defaults import ResolvedSettings

_RULE = "follows the budget and the env's cost"
_BATCH_PER_ROOT_OF_STEPS, _MIN_BATCH = 0.6, 128
_PATIENCE_SEC = 7200.0
"""Of one core. Whatever the limit, a user expects to see learning in the steps that this much time gives."""
_OVERHEAD_SEC, _MAX_STEPS_PER_SEC = 1e-4, 80_000
"""For the steps in a time limit: what a step costs beside the env, and how many one learner keeps up with."""
_STEPS_WORTH_AN_UPDATE_EACH, _MIN_UPDATES_PER_STEP, _UPDATE_SEC = 10_000, 1 / 16, 5e-3
_MIN_STEPS_PER_ENV = 5000
"""With fewer, a replay would hold little but the starts of episodes."""


class Budget(NamedTuple):
    """Ranks join their batches, so each one's sizes are those of a budget divided by the square of their number."""

    steps: float
    """About how many the run will take."""
    early_steps: float
    """Those in which it should learn. With an expensive env, they are fewer."""
    step_seconds: float
    """For one agent."""


def step_limit(s: ResolvedSettings) -> float:
    frame_skip = 4 if s.family in ("doom", "atari") else 1
    return min(s["train_for_steps"] or math.inf, (s["train_for_frames"] or math.inf) / frame_skip)


def estimate_budget(s: ResolvedSettings, hardware: Hardware, costs: EnvCosts) -> Budget:
    steps, step_seconds = step_limit(s), costs.step_seconds / max(costs.agents, 1)
    if s["train_for_seconds"] and not costs.on_device:
        cores = 1 if s["serial_mode"] or s.spec.uses_replay else hardware.cores
        overhead = _UPDATE_SEC * _MIN_UPDATES_PER_STEP if s.spec.uses_replay else _OVERHEAD_SEC
        per_second = hardware.ranks * min(cores / (step_seconds + overhead), _MAX_STEPS_PER_SEC)
        steps = min(steps, s["train_for_seconds"] * per_second)
    steps = (s.table_defaults["train_for_steps"] if steps == math.inf else steps) / hardware.ranks**2
    return Budget(steps, min(steps, _PATIENCE_SEC / step_seconds) if step_seconds else steps, step_seconds)


def fit_batches_to_budget(s: ResolvedSettings, budget: Budget) -> float:
    """Shrink an actor-critic's batch and envs together. Returns the most envs whose batches the budget can afford."""
    batch_size, envs = s.table_defaults["batch_size"], s.table_defaults["num_envs"]
    if (shrink := batch_size // _batch_size_for(budget.early_steps)) > 1:
        s.set_unless_fixed(_RULE, batch_size=batch_size // shrink, num_envs=max(envs // shrink, 1))
        if "ppo_clip_ratio" in s.spec.settings_read:  # only a trust region makes more reuse safe
            s.set_unless_fixed(_RULE, num_epochs=2 * s["num_epochs"])
    return envs * _batch_size_for(budget.steps) / batch_size


def fit_replay_ratio_to_budget(s: ResolvedSettings, budget: Budget) -> float:
    """Up to one update a step: where steps are few, or where one takes as long as an update. Returns the most envs."""
    updates = max(math.sqrt(_STEPS_WORTH_AN_UPDATE_EACH / budget.early_steps), budget.step_seconds / _UPDATE_SEC)
    updates = _nearest_power_of_two(min(max(updates, _MIN_UPDATES_PER_STEP), 1))
    s.set_unless_fixed(_RULE, replay_ratio=updates * s["batch_size"])
    return budget.steps / _MIN_STEPS_PER_ENV


def _batch_size_for(steps: float) -> int:
    """The batch and the number of updates both grow as the square root of the budget."""
    return max(int(_nearest_power_of_two(_BATCH_PER_ROOT_OF_STEPS * math.sqrt(steps))), _MIN_BATCH)


def _nearest_power_of_two(x: float) -> float:
    """Coarse, so that the noise of a measurement seldom changes a setting."""
    return 2.0 ** round(math.log2(x))
