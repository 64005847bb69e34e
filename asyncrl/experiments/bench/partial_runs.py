"""The pipeline with stages taken out, for `bench`."""

import dataclasses
import sys
from typing import Any

import numpy as np

from asyncrl.core.spaces import MASK
from asyncrl.learners.data.batch import Batch
from asyncrl.learners.learner import Learner
from asyncrl.learners.recipe import DataSource, Recipe, Trajectories
from asyncrl.runner.plan import Plan
from asyncrl.shared_mem.queues import Request
from asyncrl.workers.component import Component, Emit, StageTimer
from asyncrl.workers.inference import LocalRolloutHandles, LocalRolloutSpec
from asyncrl.workers.rollout import LocalInference, RolloutWorker
from asyncrl.workers.weight_sync import weights_layout


class _DiscardingSource(DataSource):
    def ready(self) -> bool:
        return False

    def free_capacity(self) -> int:
        return sys.maxsize

    def add(self, trajectory: Trajectories) -> None:
        pass

    def next(self, learner: Learner) -> Batch:
        raise AssertionError("a discarding source is never ready")


def without_learning(plan: Plan) -> Plan:
    """The same run, with a learner that discards every trajectory."""
    original = plan.first.algorithm
    changes: dict[str, Any] = {
        "recipe": lambda *_: Recipe(source=_DiscardingSource(), forward=lambda _: None, losses=())
    }
    algorithm = type("Sampling", (type(original),), changes)(original.config, original.spaces)
    algorithm.hogwild = False
    idle = dataclasses.replace(plan.first, algorithm=algorithm, weights_layout=weights_layout(algorithm.empty_model()))
    return dataclasses.replace(plan, policies=[idle])


class RandomRolloutSpec(LocalRolloutSpec):
    """A rollout worker that runs no network, and takes random legal actions."""

    def build(self, handles: LocalRolloutHandles, emit: Emit) -> Component:
        slots, spaces = handles.channels[0].slots, self.sampling.spaces[0]
        random = np.random.default_rng(self.actors[0].seed)
        trajectories: dict[int, dict[str, np.ndarray]] = {}

        def act(requests: list[Request]) -> None:
            for slot, t in requests:
                trajectory = trajectories.get(slot) or trajectories.setdefault(slot, slots.trajectory(slot))
                actions = trajectory["action"][t]
                actions[:] = spaces.random_actions(random, len(actions), trajectory[MASK][t] if spaces.masked else None)

        inference = LocalInference({0: act})
        return RolloutWorker(self.sampling, handles.channels, handles.broadcast, inference, StageTimer(emit), emit)
