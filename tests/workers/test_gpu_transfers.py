"""The code that feeds a GPU, on torch's meta device."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import make_config, random_trajectory

from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import STATE, input_fields
from asyncrl.learners.base import make_algorithm
from asyncrl.workers.forward import acting

SEEN = Dict(picture=Box(0, 255, (20, 20, 3), np.uint8), level=Discrete(3, start=5), speed=Box(-1, 1, (2,)))
SPACES = Spaces(SEEN, MultiDiscrete([3, 2]), masked=True)


def build(algo="appo"):
    algorithm = make_algorithm(make_config("pixels", algo=algo, use_rnn=True, use_prev_action_reward=True), SPACES)
    return algorithm, algorithm.build_model().requires_grad_(False)


def groups(trajectory, t, widths):
    timestep = {name: trajectory[name][t] for name in input_fields(SPACES)} | {STATE: trajectory[STATE]}
    return {name: np.split(x, np.cumsum(widths))[:-1] for name, x in timestep.items()}


@pytest.mark.parametrize("algo", ["appo", "r2d2", "rainbow", "iqn", "dqn"])
def test_acting_has_no_cpu_tensor_and_never_waits_for_the_device(algo):
    """A graph could not capture either. On the meta device, both raise."""
    algorithm, model = build(algo)
    parts = groups(random_trajectory(algorithm, model, 2), 0, [2])
    inputs = {name: torch.from_numpy(x).to("meta") for name, [x] in parts.items()}
    assert all(x.is_meta for x in acting(algorithm, model.to("meta"), torch.Generator())(inputs).values())
