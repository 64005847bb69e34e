"""Why a run is as fast as it is: three short runs of the real pipeline, and then each stage alone."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from asyncrl.config.q_settings import REPLAY_ALGORITHMS
from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.experiments.bench.partial_runs import random_rollout, without_learning
from asyncrl.experiments.bench.stage_costs import Cost, stage_costs
from asyncrl.experiments.bench.timing import endless_plan, time_run
from asyncrl.runner.monitoring.display import Values
from asyncrl.runner.plan import Plan
from asyncrl.system import machine

_SATURATED = 0.9


def bench(given: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    plan = endless_plan(given)
    c, cores = plan.config, machine.usable_cores()
    if c.num_policies > 1 or plan.has_rivals:
        raise SettingsError("bench times one policy. Leave out the flags for several, or for a pool, or add --tune.")
    local = dataclasses.replace(plan, config=dataclasses.replace(c, inference="local"))
    _announce("the envs alone")
    env_fps, _ = time_run(without_learning(local), seconds, False, random_rollout)
    _announce("sampling")
    sample_fps, _ = time_run(without_learning(plan), seconds, trains=False)
    _announce("training")
    train_fps, trained = time_run(plan, seconds)
    _announce("each stage on one core")
    costs = stage_costs(plan, seconds)
    idle = (trained["cpu_percent"] or 0) < _SATURATED * 100 * cores
    bottleneck = _bottleneck(costs, trained, c.inference, idle)
    return {
        "env_fps": env_fps,
        "sample_fps": sample_fps,
        "train_fps": train_fps,
        "ceiling_fps": ceiling_fps(plan, costs),
        "bottleneck": bottleneck,
        "advice": _advice(bottleneck, c, idle),
        "microseconds_per_step": {stage: 1e6 * cost.seconds for stage, cost in costs.items()},
        "best_batch": {stage: cost.batch for stage, cost in costs.items()},
        "cores": cores,
        **{name: getattr(c, name) for name in ("env", "num_envs", "num_workers", "inference", "device", "precision")},
    }


def ceiling_fps(plan: Plan, costs: Mapping[str, Cost]) -> float:
    """A stage on a GPU takes no core, but cannot go faster than the one GPU does."""
    c = plan.config
    on_gpu = [] if c.device == "cpu" else ["learner", "inference"][: 1 + (c.inference == "central")]
    on_cores = sum(cost.seconds for stage, cost in costs.items() if stage not in on_gpu)
    return plan.env_spec.frame_skip / max(
        on_cores / machine.usable_cores(), sum(costs[stage].seconds for stage in on_gpu)
    )


def _announce(title: str) -> None:
    print(f"Measuring {title}...", file=sys.stderr)


def _bottleneck(costs: Mapping[str, Cost], trained: Values, inference: str, idle: bool) -> str:
    """A stage that the others wait for while cores stand idle. Otherwise, the one that takes most of the cores."""
    if idle:
        for stage in ("learner", "inference") if inference == "central" else ("learner",):
            if (trained[f"busy_{stage}"] or 0) >= _SATURATED:
                return stage
        return max(("env", "inference"), key=costs.__getitem__)
    return max(costs, key=costs.__getitem__)


def _advice(stage: str, c: Config, idle: bool) -> str:
    """The changes that apply to this run, and those that leave learning as it is first."""
    cpu, central, replays = c.device == "cpu", c.inference == "central", c.algo in REPLAY_ALGORITHMS
    more_workers = f"--num_workers {2 * c.num_workers}" + f" --num_envs {2 * c.num_envs}" * (c.num_envs_per_worker < 2)
    changes = {
        "env": {more_workers: idle, "more cores": not idle, "a cheaper step in the env": True},
        "inference": {
            f"--policy_workers_per_policy {c.policy_workers_per_policy + 1}": central and idle,
            more_workers: idle and not central,
            "--inference central": not (cpu or central),
            f"--num_envs {2 * c.num_envs}, for larger batches": True,
            "a smaller network": True,
        },
        "learner": {
            f"--learner_threads {c.learner_threads + 1}": cpu and idle,
            "a GPU": cpu,
            "--precision bf16": not cpu and c.precision == "fp32",
            f"--batch_size {2 * c.batch_size}": True,
            f"--num_epochs {c.num_epochs // 2}": c.num_epochs > 1,
            f"--replay_ratio {c.replay_ratio / 2:g}" if replays else "": replays,
            "a smaller network": True,
        },
    }[stage]
    *others, last = (change for change, applies in changes.items() if applies)
    return f"{'Some cores are idle' if idle else 'Every core is busy'}. Try {'; '.join(others)}; or {last}."
