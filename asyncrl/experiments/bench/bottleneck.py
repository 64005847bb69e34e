"""Finds a run's bottleneck, from three short runs of the real pipeline, and then each stage alone."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from asyncrl.config.settings import Config
from asyncrl.core.errors import SettingsError
from asyncrl.experiments.bench.partial_runs import RandomRolloutSpec, without_learning
from asyncrl.experiments.bench.stage_costs import Cost, stage_costs
from asyncrl.experiments.bench.timing import endless_plan, time_run
from asyncrl.runner.monitoring.display import Values
from asyncrl.runner.plan import Plan
from asyncrl.system import machine

logger = logging.getLogger(__name__)

_SATURATED = 0.9


def bench(given: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    plan = endless_plan(given)
    c, cores = plan.config, machine.usable_cores()
    if c.num_policies > 1 or plan.has_opponents:
        raise SettingsError("bench times one policy. Leave out the flags for several, or for a pool, or add --tune.")
    local = dataclasses.replace(plan, config=dataclasses.replace(c, inference="local"))
    _announce("the envs alone")
    env_fps, _ = time_run(without_learning(local), seconds, False, RandomRolloutSpec)
    _announce("sampling")
    sample_fps, _ = time_run(without_learning(plan), seconds, trains=False)
    _announce("training")
    train_fps, summary = time_run(plan, seconds)
    _announce("each stage on one core")
    costs = stage_costs(plan, seconds)
    idle = (summary["cpu_percent"] or 0) < _SATURATED * 100 * cores
    bottleneck = _bottleneck(costs, summary, c.inference, idle)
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
    """The highest FPS that the stage costs allow. Stages on the GPU use no core, but share the one GPU."""
    c = plan.config
    on_gpu = []
    if c.device != "cpu":
        on_gpu = ["learner", "inference"] if c.inference == "central" else ["learner"]
    on_cores = sum(cost.seconds for stage, cost in costs.items() if stage not in on_gpu)
    return plan.env_spec.frame_skip / max(
        on_cores / machine.usable_cores(), sum(costs[stage].seconds for stage in on_gpu)
    )


def _announce(title: str) -> None:
    logger.info(f"Measuring {title}...")


def _bottleneck(costs: Mapping[str, Cost], summary: Values, inference: str, idle: bool) -> str:
    """With idle cores, the stage that the others wait for. Otherwise, the stage that uses the most CPU time."""
    if idle:
        for stage in ("learner", "inference") if inference == "central" else ("learner",):
            if (summary[f"busy_{stage}"] or 0) >= _SATURATED:
                return stage
        return max(("env", "inference"), key=costs.__getitem__)
    return max(costs, key=costs.__getitem__)


def _advice(stage: str, c: Config, idle: bool) -> str:
    """Suggest changes that apply to this run, starting with those that do not affect learning."""
    cpu, central = c.device == "cpu", c.inference == "central"
    more_workers = f"--num_workers {2 * c.num_workers}"
    if c.num_envs_per_worker < 2:
        more_workers += f" --num_envs {2 * c.num_envs}"
    if stage == "env":
        changes = [more_workers if idle else "more cores", "a cheaper step in the env"]
    elif stage == "inference":
        changes = []
        if idle:
            more_inference = f"--policy_workers_per_policy {c.policy_workers_per_policy + 1}"
            changes.append(more_inference if central else more_workers)
        if not (cpu or central):
            changes.append("--inference central")
        changes += [f"--num_envs {2 * c.num_envs}, for larger batches", "a smaller network"]
    else:
        changes = []
        if cpu and idle:
            changes.append(f"--learner_threads {c.learner_threads + 1}")
        if cpu:
            changes.append("a GPU")
        elif c.precision == "fp32":
            changes.append("--precision bf16")
        if not any("batch_size" in changed for _, changed in c.schedule):  # the flag would stop the batch from growing
            changes.append(f"--batch_size {2 * c.batch_size}")
        if c.num_epochs > 1:
            changes.append(f"--num_epochs {c.num_epochs // 2}")
        if c.spec.uses_replay:
            changes.append(f"--replay_ratio {c.replay_ratio / 2:g}")
        changes.append("a smaller network")
    *others, last = changes
    return f"{'Some cores are idle' if idle else 'Every core is busy'}. Try {'; '.join(others)}; or {last}."
