"""The pipeline with stages taken out, for `bench`."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from asyncrl.learners.base import Algorithm, Learner
from asyncrl.runner.plan import Plan
from asyncrl.shared_mem.queues import Request
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights
from asyncrl.spaces import MASK
from asyncrl.workers.component import Component, Emit, Stopwatch
from asyncrl.workers.rollout import LocalInference, RolloutWorker
from asyncrl.workers.snapshot import snapshot_layout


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
    algorithm = type("Sampling", (type(plan.algorithm),), changes)(plan.config, plan.algorithm.spaces)
    return dataclasses.replace(plan, algorithm=algorithm, shared=snapshot_layout(algorithm.empty_model()))


def random_rollout(
    algorithm: Algorithm[Any], action_seed: int, slots: Slots, weights: Weights, emit: Emit, **rollout: Any
) -> Component:
    """A rollout worker that runs no network, and takes random legal actions."""
    spaces, random = algorithm.spaces, np.random.default_rng(action_seed)
    trajectories: dict[int, dict[str, np.ndarray]] = {}

    def act(requests: list[Request]) -> None:
        for slot, t in requests:
            trajectory = trajectories.get(slot) or trajectories.setdefault(slot, slots.trajectory(slot))
            actions = trajectory["action"][t]
            actions[:] = spaces.random_actions(random, len(actions), trajectory[MASK][t] if spaces.masked else None)

    return RolloutWorker(slots=slots, inference=LocalInference(act), stopwatch=Stopwatch(emit), emit=emit, **rollout)
