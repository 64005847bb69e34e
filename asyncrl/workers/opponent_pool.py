"""The pool of a policy's past versions. It stands where a learner would, and publishes one of them after another."""

import contextlib
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.core.errors import SettingsError
from asyncrl.core.seeds import derive_seed
from asyncrl.learners.base import BaseAlgorithm
from asyncrl.runs.checkpoints import Checkpoints, read_checkpoint
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights
from asyncrl.workers.component import Component, Emit
from asyncrl.workers.learner.worker import starting_model
from asyncrl.workers.receiver import Trajectory, TrajectoryReceiver
from asyncrl.workers.weight_sync import WeightSync

_LEAST_STEPS_EACH = 4096  # with very short games, reading checkpoints would be most of the work


class OpponentPool(Component):
    """One version plays all of its seats, for about a game in each. Its steps serve as the version of its weights."""

    def __init__(
        self,
        algorithm: BaseAlgorithm[Any],
        checkpoints: Checkpoints,
        resume_from: Path | None,
        slots: Slots,
        weights: Weights,
        samplers: list[Connection],
        emit: Emit,
    ) -> None:
        c, self._checkpoints = algorithm.config, checkpoints
        saved = read_checkpoint(resume_from) if resume_from else None
        steps = saved["progress"]["steps"] if saved else 0
        self._model = starting_model(algorithm, saved).place("cpu", "fp32", trainable=False)
        self._weight_sync = WeightSync(self._model, weights)
        self._weight_sync.publish(steps)
        self._receiver = TrajectoryReceiver(slots, samplers, not c.async_rl)
        self._random = np.random.default_rng(derive_seed(c.seed, "opponents", steps))
        self._agent_policies, self._least_steps = c.num_envs, min(_LEAST_STEPS_EACH, c.pool_every_steps)
        self._draw()

    def step(self, timeout: float) -> None:
        if self._receiver.wait(timeout):
            self._receiver.deliver(self._agent_policies, self._count)
            if (
                self._episodes >= self._agent_policies
                and self._steps >= self._least_steps
                and not self._receiver.midway
            ):
                self._draw()

    def close(self) -> None:
        self._receiver.close()

    def _count(self, trajectory: Trajectory) -> None:
        self._steps += int(np.count_nonzero(trajectory["valid"][:-1]))
        self._episodes += int(np.count_nonzero(trajectory["episode_length"][:-1]))

    def _draw(self) -> None:
        self._steps = self._episodes = 0
        if paths := self._checkpoints.past_versions():
            with contextlib.suppress(SettingsError):  # it has just left the pool, so the last one plays on
                past = read_checkpoint(paths[int(self._random.integers(len(paths)))])
                self._model.load_state_dict(past["model"])
                self._weight_sync.publish(past["progress"]["steps"])
