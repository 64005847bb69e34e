"""Small grids: which spaces are grids, and what the encoder computes."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from grid_envs import Neighbour
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from helpers import QUICK, in_process, make_config, plan_run
from torch.nn import functional

import asyncrl
from asyncrl.core.spaces import Grid, Spaces
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.grids import Cells, GridEncoder
from asyncrl.runs.folder import RunFolder
from asyncrl.system.threads import torch_threads

FLAGS = range(0)


def grid_of(space):
    return Spaces(space, Discrete(2)).obs_leaves[0].grid


@pytest.mark.parametrize(
    ("space", "grid"),
    [
        (Box(0, 255, (7, 7, 3), np.uint8), Grid(1, 7, 7, 3, range(256))),
        (Box(0, 255, (4, 7, 7, 3), np.uint8), Grid(4, 7, 7, 12, range(256))),
        (Box(0, 1, (10, 10, 4), bool), Grid(1, 10, 10, 4, FLAGS)),
        (Box(0, 1, (6, 7, 2), np.int8), Grid(1, 6, 7, 2, FLAGS)),
        (Box(0, 1, (2, 6, 7)), Grid(2, 6, 7, 2, FLAGS)),
        (Box(0, 1, (8, 8, 111), bool), Grid(1, 8, 8, 111, FLAGS)),
        (Box(-1, 1, (3, 3), np.int8), Grid(1, 3, 3, 1, range(-1, 2))),
        (MultiBinary([3, 3, 2]), Grid(1, 3, 3, 2, FLAGS)),
        (MultiDiscrete(np.full((4, 5), 3)), Grid(1, 4, 5, 1, range(3))),
        (Box(-1, 1, (4, 8)), None),
        (Box(-np.inf, np.inf, (4, 5, 5)), None),
        (Box(0, 255, (4, 128), np.uint8), None),
        (Box(0, 10**6, (5, 5), np.int64), None),
        (Box(0, 255, (16, 16, 3), np.uint8), None),
    ],
    ids=str,
)
def test_which_spaces_are_grids(space, grid):
    assert grid_of(space) == grid


@pytest.mark.parametrize("space", [Box(-1, 4, (6, 7, 2), np.int8), Box(0, 1, (2, 3, 3), np.int8)], ids=str)
def test_the_encoder_equals_torchs_convolutions_of_one_hot_codes(space):
    grid = grid_of(space)
    encoder = GridEncoder(grid, make_config(encoder_grid_filters=[4, 3], nonlinearity="tanh")).double()
    obs = torch.tensor(np.stack([space.sample() for _ in range(5)]))
    if grid.codes:
        x = (functional.one_hot(obs.long() + 1, 6).mT.flatten(3).double() @ encoder.embedding).permute(0, 3, 1, 2)
    else:
        x = obs.double()
    for layer in encoder.convolutions:
        weight = layer.weight.unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        x = functional.conv2d(x, weight, layer.bias, padding=int(min(x.shape[2:]) < 5)).tanh()
    results = encoder(Cells(grid, False)(obs).double()), x.flatten(1)
    assert results[0].shape == (5, encoder.size)
    torch.testing.assert_close(*results)
    weights = torch.randn_like(results[0])
    torch.testing.assert_close(*(torch.autograd.grad(y, list(encoder.parameters()), weights) for y in results))


def test_each_of_256_codes_has_features_of_its_own_and_the_first_16_are_one_hot():
    codes = torch.arange(256, dtype=torch.uint8).view(-1, 1, 1).expand(-1, 3, 3)
    features = Cells(grid_of(Box(0, 255, (3, 3), np.uint8)), False)(codes)[:, 0, 0].t()
    assert len(features.unique(dim=0)) == 256
    torch.testing.assert_close(features[:16], torch.eye(16, 20))


@pytest.mark.parametrize("precision", ["int16", "bf16"])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_a_lower_precision_gives_nearly_the_same_features(precision, layer_norm):
    space, config = Box(0, 9, (4, 6, 2), np.uint8), make_config(encoder_grid_filters=[16], layer_norm=layer_norm)
    model = ActorCritic(Spaces(space, Discrete(2)), config)
    inputs = {"obs": torch.randint(10, (1, 40, 4, 6, 2)).byte(), "first": torch.ones(1, 40).bool()}, torch.zeros(40, 0)
    expected = model.features(*inputs)
    with torch_threads(1):
        features = model.place("cpu", precision, trainable=False).features(*inputs)
    torch.testing.assert_close(features, expected, atol=0.06, rtol=0)


def test_each_channel_is_standardised_over_the_cells_of_valid_timesteps():
    cells, valid = Cells(grid_of(Box(0, 1, (3, 4, 2), bool)), True), torch.rand(6, 5) < 0.7
    obs = (torch.rand(6, 5, 3, 4, 2) < torch.tensor([0.2, 0.6])).float()
    obs[~valid] = 1
    cells.update(obs, valid, lambda x: x)
    torch.testing.assert_close(
        torch.var_mean(cells(obs[valid]).flatten(1), 1, correction=0), (torch.ones(2), torch.zeros(2))
    )


def test_only_a_new_run_without_a_preset_gets_convolutions():
    plan = plan_run(env=Neighbour)
    assert plan.config.encoder_grid_filters == (16,)
    assert plan_run(env=Neighbour, preset="benchmark").config.encoder_grid_filters == ()
    record = plan.record(RunFolder(Path("run")))
    del record["encoder_grid_filters"]
    Path("run").mkdir()
    Path("run/config.json").write_text(json.dumps(record))
    assert plan_run("run/config.json", env=Neighbour).config.encoder_grid_filters == ()
    with pytest.raises(asyncrl.SettingsError, match=r"no use for --encoder_grid_filters: .* no small grid"):
        plan_run(encoder_grid_filters=[8])


@pytest.mark.full
def test_a_grid_of_codes_is_learnt_and_exported():
    run = asyncrl.run(**QUICK | {"num_envs": 32, "batch_size": 256}, env=Neighbour, train_for_steps=40_000)
    assert run.summary["score_mean"] > 0.9 and run.summary["update_mode"] == "graph"
    assert in_process("export", run.run_dir, "--out", "grid.onnx") == 0
    obs = np.stack([Neighbour().reset(seed=seed)[0] for seed in range(20)])
    actions = onnxruntime.InferenceSession("grid.onnx").run(["action"], {"obs": obs})[0]
    assert actions.tolist() == asyncrl.load_policy(run.run_dir).act_batch(obs, deterministic=True)[0].tolist()
