"""The pool of a policy's past versions. It takes a learner's place, and publishes one past version after another."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.core.errors import SettingsError
from asyncrl.core.seeds import derive_seed
from asyncrl.learners.base import AlgorithmImplementation
from asyncrl.runs.checkpoints import Checkpoints, read_checkpoint
from asyncrl.shared_mem.weights import Weights
from asyncrl.workers.component import Component, ComponentSpec, Emit
from asyncrl.workers.learner.job import LearnerHandles
from asyncrl.workers.learner.worker import starting_model
from asyncrl.workers.receiver import SlotLinks, Trajectories, TrajectoryReceiver
from asyncrl.workers.weight_sync import WeightSync

_MIN_STEPS_PER_VERSION = 4096  # with very short games, reading checkpoints would be most of the work


@dataclass(frozen=True)
class PoolSpec(ComponentSpec[LearnerHandles]):
    algorithm: AlgorithmImplementation[Any]
    checkpoints: Checkpoints
    resume_from: Path | None

    def build(self, handles: LearnerHandles, emit: Emit) -> Component:
        return OpponentPool(self, handles)


class OpponentPool(Component):
    """One past version controls all the pool's agents, for about one game each. Its step count is its version."""

    def __init__(self, spec: PoolSpec, handles: LearnerHandles) -> None:
        assert isinstance(handles.weights, Weights) and isinstance(handles.sampling, SlotLinks)
        algorithm, resume_from = spec.algorithm, spec.resume_from
        c, self._checkpoints = algorithm.config, spec.checkpoints
        saved = read_checkpoint(resume_from) if resume_from else None
        steps = saved["progress"]["steps"] if saved else 0
        self._model = starting_model(algorithm, saved).place("cpu", "fp32", trainable=False)
        self._weight_sync = WeightSync(self._model, handles.weights)
        self._weight_sync.publish(steps)
        self._receiver = TrajectoryReceiver(handles.sampling, not c.async_rl)
        self._random = np.random.default_rng(derive_seed(c.seed, "opponents", steps))
        self._agents, self._min_steps = c.num_envs, min(_MIN_STEPS_PER_VERSION, c.pool_every_steps)
        self._sample_opponent()

    def step(self, timeout: float) -> None:
        if self._receiver.wait(timeout):
            self._receiver.deliver(self._agents, self._count)
            if self._episodes >= self._agents and self._steps >= self._min_steps and not self._receiver.midway:
                self._sample_opponent()

    def close(self) -> None:
        self._receiver.close()

    def _count(self, trajectory: Trajectories) -> None:
        self._steps += int(np.count_nonzero(trajectory["valid"][:-1]))
        self._episodes += int(np.count_nonzero(trajectory["episode_length"][:-1]))

    def _sample_opponent(self) -> None:
        self._steps = self._episodes = 0
        if paths := self._checkpoints.past_versions():
            with contextlib.suppress(SettingsError):  # that version was just deleted, so the current one stays
                past = read_checkpoint(paths[int(self._random.integers(len(paths)))])
                self._model.load_state_dict(past["model"])
                self._weight_sync.publish(past["progress"]["steps"])
