"""Four short runs of the real pipeline: envs alone, sampling, training, and one stage at a time on one core."""

import asyncio
import dataclasses
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from asyncrl import machine
from asyncrl.config.q_settings import REPLAY_ALGORITHMS
from asyncrl.config.settings import LIMITS
from asyncrl.runner import jobs
from asyncrl.runner.display import Display, Values
from asyncrl.runner.launch import carry_out
from asyncrl.runner.partial_runs import random_rollout, without_learning
from asyncrl.runner.plan import Plan, make_plan
from asyncrl.runner.wiring import wire
from asyncrl.runs.folder import RunFolder
from asyncrl.signals import StopRequest

_SATURATED = 0.9
_ADVICE = {
    "env": "Use more cores (--num_workers), or make the env's step cheaper.",
    "inference": "Raise --num_envs for larger batches, or use a smaller network.",
    "learner": "Use a GPU, more --learner_threads, fewer --num_epochs or a smaller network.",
}


class _Timer(Display):
    """Times a run between two arrivals of frames, after its first ones, and then ends it."""

    def __init__(self, seconds: float, trains: bool, stop: StopRequest) -> None:
        self._seconds, self._trains, self._stop = seconds, trains, stop
        self._marks: list[Values] = []

    def refresh(self, values: Values) -> None:
        warm = values["updates"] >= 2 if self._trains else values["frames"] > 0
        if warm and not self._stop.enough and (not self._marks or values["frames"] > self._marks[-1]["frames"]):
            self._marks.append(values)
            self._stop.enough = self._grown("seconds") >= self._seconds

    def fps(self) -> float:
        return self._grown("frames") / self._grown("seconds")

    def _grown(self, name: str) -> float:
        return self._marks[-1][name] - self._marks[0][name]


def bench(given: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    # A limit that is never reached, since a schedule may need one.
    given = {**given, **dict.fromkeys(LIMITS), "train_for_steps": 10**15, "save_every_sec": 1e9}
    given |= {"eval_every_steps": None, "eval_video": False}
    if given.get("algo") in REPLAY_ALGORITHMS:
        given |= {"replay_start": 0, "save_replay_every_sec": 0.0}
    plan = make_plan(given, None)
    c, cores = plan.config, machine.usable_cores()

    def measure(title: str, plan: Plan, trains: bool, rollout: Any = jobs.local_rollout) -> tuple[float, Values]:
        print(f"Measuring {title}...", file=sys.stderr)
        if not trains:
            plan = without_learning(plan)
        stop = StopRequest()
        timer = _Timer(seconds, trains, stop)
        with tempfile.TemporaryDirectory(prefix="asyncrl-bench-") as scratch, stop.listening():
            make_jobs = partial(wire, local_rollout=rollout)
            summary = asyncio.run(carry_out(plan, RunFolder(Path(scratch)), timer, stop, make_jobs))
        stop.raise_if_signalled()
        return timer.fps(), summary

    env_fps, _ = measure("the envs alone", _varied(plan, inference="local"), False, random_rollout)
    sample_fps, _ = measure("sampling", plan, False)
    train_fps, trained = measure("training", plan, True)
    one_worker = _varied(plan, serial_mode=True, num_workers=1, num_envs=c.num_envs_per_worker, learner_threads=1)
    allowed = machine.allowed_cores()
    try:
        machine.pin(allowed[:1])
        _, alone = measure("each stage on one core", one_worker, True)
    finally:
        machine.pin(allowed)

    costs = {stage: alone["stage_seconds"][stage] / alone["steps"] for stage in _ADVICE}
    # A stage on a GPU takes no core, but cannot go faster than the one GPU does.
    on_gpu = [] if c.device == "cpu" else ["learner", "inference"][: 1 + (c.inference == "central")]
    on_cores = sum(cost for stage, cost in costs.items() if stage not in on_gpu)
    step_seconds = max(on_cores / cores, sum(costs[stage] for stage in on_gpu))
    bottleneck = _bottleneck(costs, trained, c.inference, cores)
    return {
        "env_fps": env_fps,
        "sample_fps": sample_fps,
        "train_fps": train_fps,
        "ceiling_fps": plan.task.frame_skip / step_seconds,
        "bottleneck": bottleneck,
        "advice": _ADVICE[bottleneck],
        "microseconds_per_step": {stage: 1e6 * cost for stage, cost in costs.items()},
        "cores": cores,
        **{name: getattr(c, name) for name in ("env", "num_envs", "num_workers", "inference", "device", "precision")},
    }


def _varied(plan: Plan, **changes: Any) -> Plan:
    config = dataclasses.replace(plan.config, **changes)
    return dataclasses.replace(plan, algorithm=type(plan.algorithm)(config, plan.algorithm.spaces))


def _bottleneck(costs: Mapping[str, float], trained: Values, inference: str, cores: int) -> str:
    """A stage that the others wait for while cores stand idle. Otherwise, the one that takes most of the cores."""
    if (trained["cpu_percent"] or 0) < _SATURATED * 100 * cores:
        for stage in ("learner", "inference") if inference == "central" else ("learner",):
            if (trained[f"busy_{stage}"] or 0) >= _SATURATED:
                return stage
        return max(("env", "inference"), key=costs.__getitem__)
    return max(costs, key=costs.__getitem__)
