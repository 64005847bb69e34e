"""The code that feeds a GPU, on the CPU, on torch's meta device, and on CUDA where there is one."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import make_config, random_trajectory

from asyncrl.learners.registry import make_algorithm
from asyncrl.shared_mem.weights import Weights
from asyncrl.spaces import Spaces
from asyncrl.trajectory import STATE, input_columns
from asyncrl.transfers import Uploader, host_tensor
from asyncrl.workers.forward import Direct, Staged
from asyncrl.workers.snapshot import Snapshot, snapshot_layout

NEEDS_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]
SEEN = Dict(picture=Box(0, 255, (20, 20, 3), np.uint8), level=Discrete(3, start=5), speed=Box(-1, 1, (2,)))
SPACES = Spaces(SEEN, MultiDiscrete([3, 2]), masked=True)


def build(algo="appo"):
    algorithm = make_algorithm(make_config("pixels", algo=algo, use_rnn=True, use_prev_action_reward=True), SPACES)
    return algorithm, algorithm.build_model().requires_grad_(False)


def acting(algorithm, model, generator):
    def act(inputs):
        outputs, state = algorithm.act(model, {name: x[None] for name, x in inputs.items()}, inputs[STATE], generator)
        return {name: x[0] for name, x in outputs.items()} | {STATE: state}

    return act


def groups(trajectory, t, widths):
    row = {name: trajectory[name][t] for name in input_columns(SPACES)} | {STATE: trajectory[STATE]}
    return {name: np.split(x, np.cumsum(widths))[:-1] for name, x in row.items()}


@pytest.mark.parametrize("device", DEVICES)
def test_padded_batches_of_any_size_give_the_plain_results_and_fresh_noise(device):
    algorithm, model = build()
    trajectory, notices, generator = random_trajectory(algorithm, model, 9), [], torch.Generator(device)
    direct, placed = Direct(acting(algorithm, model, None)), copy.deepcopy(model).to(device)
    staged = Staged(acting(algorithm, placed, generator), torch.device(device), generator, notices.append)
    for t, widths in enumerate([[3], [4, 3], [1], [2, 3], [4, 5], [3]]):
        for own in (model, placed):  # a recorded graph must see new weights
            own.value_head.bias.add_(1)
        expected, got = direct(groups(trajectory, t, widths)), staged(groups(trajectory, t, widths))
        for name in ("value", "distribution", STATE):
            np.testing.assert_allclose(got[name], expected[name], atol=1e-5 if device == "cpu" else 1e-2)
    assert len({staged(groups(trajectory, 0, [9]))["action"].tobytes() for _ in range(5)}) > 1
    assert not notices


@pytest.mark.parametrize("algo", ["appo", "r2d2", "rainbow", "iqn", "dqn"])
def test_acting_has_no_cpu_tensor_and_never_waits_for_the_device(algo):
    """A graph could not record either. On the meta device, both raise."""
    algorithm, model = build(algo)
    parts = groups(random_trajectory(algorithm, model, 2), 0, [2])
    inputs = {name: torch.from_numpy(x).to("meta") for name, [x] in parts.items()}
    assert all(x.is_meta for x in acting(algorithm, model.to("meta"), torch.Generator())(inputs).values())


@pytest.mark.parametrize("device", DEVICES)
def test_staged_weights_go_out_whole_and_in_order(device):
    model, follower = (build()[1].to(device) for _ in range(2))
    weights = Weights(snapshot_layout(model))
    writer, reader = Snapshot(model, weights, staged=True), Snapshot(follower, weights, staged=True)
    writer.publish(1, wait=False)
    assert weights.version == -1
    first = copy.deepcopy(model.state_dict())
    model.value_head.bias.add_(1)
    writer.publish(2, wait=False)
    for version, expected in ((1, first), (2, model.state_dict())):
        reader.fetch()
        assert reader.version == version
        torch.testing.assert_close(follower.state_dict(), expected, rtol=0, atol=0)
        assert writer.settle(wait=True)


@pytest.mark.parametrize("device", DEVICES)
def test_an_upload_arrives_before_it_is_read(device):
    upload, device = Uploader(torch.device(device)), torch.device(device)
    sums = [upload({"x": host_tensor((2**22,), torch.int64, device).fill_(i)})["x"].sum() for i in range(8)]
    assert [int(x) for x in sums] == [i * 2**22 for i in range(8)]
