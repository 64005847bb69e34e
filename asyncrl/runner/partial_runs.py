"""The pipeline with stages taken out, for `bench`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from asyncrl.learners.base import Algorithm, Learner
from asyncrl.shared_mem.queues import Request
from asyncrl.shared_mem.slots import Slots
from asyncrl.shared_mem.weights import Weights
from asyncrl.spaces import MASK
from asyncrl.workers.component import Component, Emit, Stopwatch
from asyncrl.workers.rollout import LocalInference, RolloutWorker


class _Discarding(Learner):
    def ready(self) -> bool:
        return False

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        pass

    def update(self, learning_rate: float) -> dict[str, Tensor]:
        raise AssertionError("it is never ready")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


def without_learning(algorithm: Algorithm[Any]) -> Algorithm[Any]:
    """The same algorithm, with a learner that throws every trajectory away."""
    sampling = type("Sampling", (type(algorithm),), {"build_learner": lambda *_: _Discarding()})
    return sampling(algorithm.config, algorithm.spaces)


def random_rollout(
    algorithm: Algorithm[Any], action_seed: int, slots: Slots, weights: Weights, emit: Emit, **rollout: Any
) -> Component:
    """A rollout worker that runs no network, and takes random legal actions."""
    spaces, random = algorithm.spaces, np.random.default_rng(action_seed)
    ends = np.cumsum(spaces.action_choices, dtype=int)
    trajectories: dict[int, dict[str, np.ndarray]] = {}

    def act(requests: list[Request]) -> None:
        for slot, t in requests:
            trajectory = trajectories.get(slot) or trajectories.setdefault(slot, slots.trajectory(slot))
            actions = trajectory["action"][t]
            scores = random.random((len(actions), sum(spaces.action_choices)))
            if spaces.masked:
                scores += trajectory[MASK][t]
            for head, (end, choices) in enumerate(zip(ends, spaces.action_choices, strict=True)):
                actions[:, head] = scores[:, end - choices : end].argmax(axis=1)
            if spaces.continuous_size:
                actions[:, len(ends) :] = random.uniform(-1, 1, (len(actions), spaces.continuous_size))

    return RolloutWorker(slots=slots, inference=LocalInference(act), stopwatch=Stopwatch(emit), emit=emit, **rollout)
