"""`bench --tune`: a greedy search for the highest FPS, over the settings for workers, envs and threads."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from asyncrl.config.fields import AUTO
from asyncrl.config.given import Given
from asyncrl.config.settings import Config
from asyncrl.core.errors import RunError, SettingsError
from asyncrl.experiments.bench.timing import endless_plan, time_run
from asyncrl.system import machine

logger = logging.getLogger(__name__)

_MIN_SPEEDUP = 1.05
_TRIALS_PLANNED = 20
_MAX_ENV_GROWTH = 4  # more envs raise the policy lag, which this search does not measure

_MOVES: tuple[tuple[str, Callable[[Config], Any]], ...] = (
    ("inference", lambda c: "central" if c.inference == "local" else "local"),
    ("num_workers", lambda c: min(2 * c.num_workers, c.num_envs)),
    ("num_workers", lambda c: max(c.num_workers // 2, 1)),
    ("num_envs", lambda c: 2 * c.num_envs),
    ("learner_threads", lambda c: min(2 * c.learner_threads, machine.usable_cores() if c.device == "cpu" else 1)),
    ("policy_workers_per_policy", lambda c: c.policy_workers_per_policy + (1 if c.inference == "central" else 0)),
    ("num_envs", lambda c: max(c.num_envs // 2, c.num_workers)),
    ("set_workers_cpu_affinity", lambda c: False),
)


def tune(given: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    """Keep and repeat each move that raises the FPS. The user's settings, the batch size and the rollout stay fixed."""
    deadline, plan = time.monotonic() + seconds, endless_plan(given)
    start = best = plan.config
    fixed = {name for name, value in given.items() if value is not AUTO}
    if start.preset or not start.async_rl or start.spec.hogwild or "num_envs_per_worker" in fixed:
        fixed.add("num_envs")  # in these cases it affects learning
    if start.spec.hogwild or "num_envs_per_worker" in fixed:
        fixed.add("num_workers")
    trials: list[dict[str, Any]] = []

    def measure(changes: dict[str, Any]) -> tuple[Config, dict[str, Any], float]:
        trial = endless_plan(Given.of(given).changed(changes))
        drifted = [name for name in ("num_envs", "rollout", "batch_size") if name not in changes]
        if held := {
            name: getattr(start, name) for name in drifted if getattr(trial.config, name) != getattr(start, name)
        }:
            held |= {"schedule": start.schedule} if start.schedule else {}  # or it would lose its batch sizes
            trial = endless_plan(Given.of(given).changed(changes := changes | held))
        trials.append({"settings": changes, "train_fps": (fps := time_run(trial, seconds / _TRIALS_PLANNED)[0])})
        logger.info(f"{fps:>12,.0f} FPS  {' '.join(f'--{k}={v}' for k, v in changes.items()) or 'as given'}")
        return trial.config, changes, fps

    _, kept, best_fps = measure({})
    for name, move in _MOVES if not start.serial_mode else ():
        while name not in fixed and (value := move(best)) != getattr(best, name) and time.monotonic() < deadline:
            already_tried = any(t["settings"].get(name, getattr(start, name)) == value for t in trials)
            if already_tried or (name == "num_envs" and value > _MAX_ENV_GROWTH * start.num_envs):
                break
            try:
                config, changes, fps = measure(kept | {name: value})
            except (SettingsError, RunError):  # the move does not fit this algorithm, env or machine
                break
            if fps < _MIN_SPEEDUP * best_fps:
                break
            best, kept, best_fps = config, changes, fps
    return {"settings": kept, "train_fps": best_fps, "untuned_fps": trials[0]["train_fps"], "trials": trials}
