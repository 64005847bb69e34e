"""The pipeline with stages taken out, for `bench`."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from asyncrl.core.spaces import MASK
from asyncrl.learners.base import Learner
from asyncrl.runner.jobs import Actors
from asyncrl.runner.plan import Plan
from asyncrl.shared_mem.queues import Request
from asyncrl.workers.component import Component, Emit, StageTimer
from asyncrl.workers.rollout import LocalInference, PolicyChannel, RolloutWorker
from asyncrl.workers.weight_sync import weights_layout


class _Discarding(Learner):
    def ready(self) -> bool:
        return False

    def room(self) -> int:
        return sys.maxsize

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        pass

    def update(self, learning_rate: float) -> dict[str, Tensor]:
        raise AssertionError("it is never ready")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


def without_learning(plan: Plan) -> Plan:
    """The same run, with a learner that throws every trajectory away."""
    changes = {"build_learner": lambda *_: _Discarding(), "hogwild": False}
    own = plan.first.algorithm
    algorithm = type("Sampling", (type(own),), changes)(own.config, own.spaces)
    idle = dataclasses.replace(plan.first, algorithm=algorithm, shared=weights_layout(algorithm.empty_model()))
    return dataclasses.replace(plan, policies=[idle])


def random_rollout(
    actors: Actors, channels: Mapping[int, PolicyChannel], weights: Any, emit: Emit, **rollout: Any
) -> Component:
    """A rollout worker that runs no network, and takes random legal actions."""
    (algorithm, seed), slots = actors[0], channels[0].slots
    spaces, random = algorithm.spaces, np.random.default_rng(seed)
    trajectories: dict[int, dict[str, np.ndarray]] = {}

    def act(requests: list[Request]) -> None:
        for slot, t in requests:
            trajectory = trajectories.get(slot) or trajectories.setdefault(slot, slots.trajectory(slot))
            actions = trajectory["action"][t]
            actions[:] = spaces.random_actions(random, len(actions), trajectory[MASK][t] if spaces.masked else None)

    return RolloutWorker(
        channels=channels, inference=LocalInference({0: act}), timer=StageTimer(emit), emit=emit, **rollout
    )
