"""Timing a short run of the real pipeline, which keeps no files."""

import asyncio
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from asyncrl.algorithms.registry import requested_spec
from asyncrl.config.env_settings import EvalSettings
from asyncrl.config.fields import settings_of
from asyncrl.config.given import Given
from asyncrl.config.settings import LIMITS
from asyncrl.core.errors import SettingsError
from asyncrl.learners.base import make_algorithm
from asyncrl.runner.launch import execute
from asyncrl.runner.monitoring.display import Display, Values
from asyncrl.runner.plan import Plan, make_plan
from asyncrl.runner.wiring import wire
from asyncrl.runs.folder import RunFolder
from asyncrl.runs.progress import Progress
from asyncrl.system.signals import StopRequest
from asyncrl.workers.inference import LocalRolloutSpec


def endless_plan(given: Mapping[str, Any]) -> Plan:
    """The run that these settings describe, changed to train from the first step, never save and never end."""
    changes: dict[str, Any] = {"save_every_sec": 1e9}
    changes |= {"eval_every_steps": None, "eval_opponent": None, "eval_video": False, "with_wandb": False}
    spec = requested_spec(given)
    if spec.is_q_learner:  # use the final epsilon, as most of a run does: a random action may skip the network
        changes |= {"epsilon_decay_steps": 1}
    if spec.uses_replay:
        changes |= {"replay_start": 0, "save_replay_every_sec": 0.0}
    recorded = {*Given.of(given).recorded, *changes, *settings_of(EvalSettings)}
    plan = make_plan(Given({**given, **changes}, recorded), None)
    if plan.env_spec.tensor_env:
        plan.env_spec.close()
        raise SettingsError(
            "bench times the worker processes, and a tensor env has none. "
            "Use train with --train_for_seconds: its status line has the FPS and each stage's share of the time."
        )
    if plan.env_spec.turn_based:
        raise SettingsError(
            "bench does not time turn-based games. "
            "Use train with --train_for_seconds: its status line has the FPS and each stage's share of the time."
        )
    return _without_limits(plan)


def _without_limits(plan: Plan) -> Plan:
    """The limits go only now, since defaults follow them. One that is never reached stays, for the schedules."""
    limits: dict[str, Any] = {**dict.fromkeys(LIMITS), "train_for_steps": 10**15}
    config = replace(plan.config, **limits)
    policies = [
        replace(
            policy,
            algorithm=make_algorithm(replace(policy.algorithm.config, **limits), policy.algorithm.spaces),
            progress=Progress(config, plan.env_spec.frame_skip),
        )
        for policy in plan.policies
    ]
    return replace(plan, config=config, policies=policies)


class _Timer(Display):
    """Times a run between two changes of its frame count, after warm-up, and then stops the run."""

    def __init__(self, seconds: float, trains: bool, stop: StopRequest) -> None:
        self._seconds, self._trains, self._stop = seconds, trains, stop
        self._samples: list[Values] = []

    def refresh(self, values: Values) -> None:
        warm = values["updates"] >= 2 if self._trains else values["frames"] > 0
        if warm and not self._stop.finished and (not self._samples or values["frames"] > self._samples[-1]["frames"]):
            self._samples.append(values)
            self._stop.finished = self._increase("seconds") >= self._seconds

    def fps(self) -> float:
        return self._increase("frames") / self._increase("seconds")

    def _increase(self, name: str) -> float:
        return self._samples[-1][name] - self._samples[0][name]


def time_run(
    plan: Plan, seconds: float, trains: bool = True, rollout: type[LocalRolloutSpec] = LocalRolloutSpec
) -> tuple[float, Values]:
    """Run the plan for about `seconds`, and return its FPS and its summary."""
    stop = StopRequest()
    timer = _Timer(seconds, trains, stop)
    with tempfile.TemporaryDirectory(prefix="asyncrl-bench-") as scratch, stop.listening():
        make_jobs = partial(wire, local_rollout=rollout)
        summary = asyncio.run(execute(plan, RunFolder(Path(scratch)), timer, stop, make_jobs))
    stop.raise_if_signalled()
    return timer.fps(), summary
