import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import PROCESSES, QUICK, load, make_config, random_trajectory

import asyncrl
from asyncrl.core.spaces import Spaces
from asyncrl.learners.base import make_algorithm
from asyncrl.learners.network_health import NetworkHealth


@pytest.mark.parametrize(("nonlinearity", "bias"), [("relu", -50), ("elu", -50), ("tanh", 9)])
def test_units_that_are_off_or_saturated_count_as_dead_from_the_next_measurement_on(nonlinearity, bias):
    torch.manual_seed(0)
    config = make_config(nonlinearity=nonlinearity, encoder_mlp_layers=[8], rollout=32)
    algorithm = make_algorithm(config, Spaces(Box(-1, 1, (3,), np.float32), Discrete(2)))
    model = algorithm.build_model()
    health, trajectory = NetworkHealth(model), random_trajectory(algorithm, model, 24)

    def dead_units(updates):
        health.observe(trajectory, updates)
        return health.metrics()["dead_units"]

    assert [dead_units(1), dead_units(2)] == [None, 0]  # one trajectory is too few observations
    model.towers[0].encoder.vector[0].bias.data[:2] = bias
    assert [dead_units(updates) for updates in (500, 1001, 1002, 1003)] == [0, 0, 0, 0.25]


def test_a_filter_is_alive_if_it_responds_anywhere_and_invalid_steps_do_not_count():
    torch.manual_seed(0)
    config = make_config("pixels", encoder_conv_mlp_layers=[], nonlinearity="tanh", rollout=64)
    algorithm = make_algorithm(config, Spaces(Box(0, 255, (24, 24, 1), np.uint8), Discrete(2)))
    model = algorithm.build_model()
    trajectory = random_trajectory(algorithm, model, 16)

    def dead_units():
        health = NetworkHealth(model)
        for _ in range(2):
            health.observe(trajectory, 1)
        return health.metrics()["dead_units"]

    trajectory["obs"][:, :, 6:] = 0
    assert dead_units() == 0
    assert not trajectory["valid"][:-1].all()
    trajectory["obs"][trajectory["valid"]] = 0
    assert dead_units() == 1


def test_a3c_logs_the_norm_of_the_weights_that_its_workers_share():
    result = asyncrl.run(**PROCESSES, algo="a3c", env="CartPole-v1", train_for_steps=4000)
    records = map(json.loads, (result.run_dir / "metrics.jsonl").read_text().splitlines())
    assert len({record["weight_norm"] for record in records}) > 10


def test_a_run_logs_both_signs():
    result = asyncrl.run(**QUICK, env="CartPole-v1", train_for_steps=2000)
    weights = [x for name, x in load(result.run_dir)["model"].items() if name.endswith(("weight", "bias"))]
    assert result.summary["weight_norm"] == pytest.approx(sum(x.square().sum().item() for x in weights) ** 0.5)
    assert result.summary["dead_units"] == 0
