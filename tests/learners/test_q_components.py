"""The parts of the Q learners, one at a time."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from helpers import make_config
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import empty_timestep, input_fields
from asyncrl.learners.base import make_algorithm
from asyncrl.learners.optim import make_optimizer
from asyncrl.models.joint_actions import JointActions
from asyncrl.ops import q_learning as ops
from asyncrl.ops.n_step import n_step
from asyncrl.ops.q_targets import Transition, td_target

PONG = Spaces(Box(0, 255, (4, 84, 84), np.uint8), Discrete(6))
TINY_PICTURES = Spaces(Box(0, 255, (16, 16), np.uint8), Discrete(4), masked=True)
VECTORS = Spaces(Box(-1, 1, (3,)), Discrete(4))


def test_rescaling_has_the_published_values_and_an_exact_inverse():
    assert ops.rescale(torch.tensor([3.0, -99, 0])).tolist() == pytest.approx([1.003, -9.099, 0])
    x = torch.tensor([0, 1e-6, -1e-3, 0.5, -7, 1e3, -1e6, 1e9], requires_grad=True)
    back = ops.unscale(ops.rescale(x))
    torch.testing.assert_close(back, x, rtol=2e-6, atol=0)
    torch.testing.assert_close(torch.autograd.grad(back.sum(), x)[0], torch.ones(8))


@pytest.mark.parametrize(("terminated", "target"), [(False, 5.95), (True, 1.9)])
def test_an_n_step_return_stops_at_the_episodes_end(terminated, target):
    rewards, ends = np.float32([[1], [1], [100], [100]]), np.array([[False], [terminated], [False], [False]])
    valid = np.array([[True], [True], [terminated], [True]])
    reward, discount, row = n_step(rewards, ends, valid, length=1, n=3, gamma=0.9)
    assert (reward + discount * np.array([0, 0, 5, 100, 100])[row]).item() == pytest.approx(target)


@pytest.mark.parametrize(("reward", "atom"), [(0, 25), (15, 50), (-15, 0), (10, 50), (-10, 0), (2, 30)])
def test_a_c51_target_on_an_atom_keeps_its_mass(reward, atom):
    mass = ops.project(torch.full((51,), float(reward)), torch.rand(51).softmax(0), torch.linspace(-10, 10, 51))
    torch.testing.assert_close(mass, torch.eye(51)[atom], atol=1e-5, rtol=0)


@given(reward=st.floats(-20, 20), discount=st.floats(0, 1), count=st.integers(2, 60))
def test_the_projection_is_the_published_one(reward, discount, count):
    z, p = torch.linspace(-10, 10, count, dtype=torch.float64), torch.rand(count, dtype=torch.float64).softmax(0)
    moved = (reward + discount * z).clamp(-10, 10)
    expected = torch.stack([(p * (1 - (moved - atom).abs() / (z[1] - z[0])).clamp(min=0)).sum() for atom in z])
    mass = ops.project(reward + discount * z, p, z)
    torch.testing.assert_close(mass, expected)
    assert mass.sum().item() == pytest.approx(1)


def test_masks_apply_to_the_target_and_to_exploration():
    after = JointActions((2,)).mask_illegal(torch.tensor([1.0, 100]), torch.tensor([True, False]))
    assert td_target(Transition(None, 0, 0.9, None, after, after.argmax()), None).item() == pytest.approx(0.9)
    values = torch.tensor([0.0, ops.ILLEGAL, 1, -5]).expand(30_000, 4)
    shares = ops.epsilon_greedy(values, 0.3, None).bincount() / 30_000
    assert shares.tolist() == pytest.approx([0.1, 0, 0.8, 0.1], abs=0.01)
    assert shares[1] == 0


def test_joint_actions_cover_every_combination_once():
    actions = JointActions((3, 3, 2, 2, 11))
    vectors = actions.split(torch.arange(396))
    assert len({tuple(vector) for vector in vectors.tolist()}) == actions.count == 396
    assert all(MultiDiscrete([3, 3, 2, 2, 11]).contains(vector) for vector in vectors.long().numpy())
    assert torch.equal(actions.join(vectors), torch.arange(396))


def actor(envs, spaces=VECTORS, **settings):
    algorithm = make_algorithm(make_config(num_envs=max(envs) + 1, **settings), spaces)
    model, generator = algorithm.build_model(), torch.Generator().manual_seed(0)
    row = empty_timestep(input_fields(spaces), len(envs))
    row["env"][:], row["obs"][:] = envs, 1
    if spaces.masked:
        row["action_mask"][:, 1:] = True
    rows, state = {name: torch.from_numpy(x[None]) for name, x in row.items()}, torch.zeros(len(envs), model.state_size)
    return model, lambda greedy=False: algorithm.act(model, rows, state, None if greedy else generator)[0]


@pytest.mark.parametrize(("count", "epsilons"), [(1, [0.4]), (8, [0.4 ** (1 + i) for i in range(8)])])
def test_each_env_explores_at_its_rung_of_the_ladder(count, epsilons):
    acted = actor([*range(count)] * 4000, algo="apex")[1]()
    not_best = (acted["q"] < acted["value"]).reshape(-1, count).float().mean(0)
    assert not_best.tolist() == pytest.approx([0.75 * epsilon for epsilon in epsilons], abs=0.02)


def test_outside_training_epsilon_is_eval_epsilon():
    model, act = actor([0] * 8000, algo="apex", eval_epsilon=0.2)
    model.eval()
    sampled, greedy = act(), act(greedy=True)
    assert (sampled["q"] < sampled["value"]).float().mean().item() == pytest.approx(0.15, abs=0.02)
    assert torch.equal(greedy["q"], greedy["value"])


@pytest.mark.parametrize("spaces", [VECTORS, TINY_PICTURES], ids=["vectors", "pictures"])
@pytest.mark.parametrize("algo", ["rainbow", "iqn"])
def test_noise_is_drawn_afresh_while_collecting_and_left_out_in_evaluation(algo, spaces):
    model, act = actor([0], spaces, algo=algo, epsilon_start=0, eval_epsilon=0, num_quantiles=1)
    assert len({act()["action"].item() for _ in range(50)}) > 1
    model.eval()
    assert len({act()["action"].item() for _ in range(50)}) == 1


def test_leaving_the_network_out_for_random_actions_keeps_the_policy():
    _, act = actor([0] * 3000, TINY_PICTURES, algo="dqn", epsilon_start=0.6)
    best, shares = int(act(greedy=True)["action"][0, 0]), act()["action"].long().flatten().bincount() / 3000
    assert shares.tolist() == pytest.approx([0, *(0.2 + 0.4 * (action == best) for action in (1, 2, 3))], abs=0.025)
    assert shares[0] == 0


def test_noisy_layers_start_and_draw_as_published():
    model, _ = actor([0], algo="rainbow", noisy_sigma=0.5, encoder_mlp_layers=[400])
    layer = model.advantage[1]
    assert layer.weight.abs().max().item() == pytest.approx(1 / 20, rel=0.01)
    assert torch.cat((layer.weight_sigma.flatten(), layer.bias_sigma)).unique().tolist() == pytest.approx([0.5 / 20])
    layer.draw(torch.Generator().manual_seed(3))
    normal = torch.randn(len(layer.noise), generator=torch.Generator().manual_seed(3))
    torch.testing.assert_close(layer.noise, normal.sign() * normal.abs().sqrt())


def parameters(algo, **settings):
    model = make_algorithm(make_config("atari", algo=algo, **settings), PONG).empty_model()
    return sum(p.numel() for p in model.parameters())


def test_the_published_networks_have_their_sizes():
    def layer(inputs, outputs):
        return (inputs + 1) * outputs

    convolutions = layer(4 * 64, 32) + layer(32 * 16, 64) + layer(64 * 9, 64)
    assert parameters("dqn", preset="reference") == convolutions + layer(3136, 512) + layer(512, 6)
    streams = 2 * layer(3136, 512) + layer(512, 6 * 51) + layer(512, 51)
    assert parameters("rainbow", preset="reference") == convolutions + 2 * streams
    streams = 2 * layer(576, 256) + layer(256, 6 * 51) + layer(256, 51)
    assert parameters("rainbow", preset="data_efficient") == layer(100, 32) + layer(800, 64) + 2 * streams
    lstm = layer(3136, 2048) + layer(512, 2048)
    assert parameters("drqn", preset="reference") == convolutions + lstm + layer(512, 6)


@pytest.mark.parametrize("settings", [{"preset": "reference"}, {"rnn_type": "gru", "layer_norm": True}], ids=str)
def test_the_feed_forward_twin_matches_the_parameter_count(settings):
    twin = parameters("r2d2", use_rnn=False, match_rnn_parameters=True, **settings)
    assert twin == pytest.approx(parameters("r2d2", **settings), rel=0.001)


def test_layer_norm_precedes_every_activation():
    model = make_algorithm(make_config("atari", algo="pqn"), PONG).build_model().requires_grad_(False)
    seen = []
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_pre_hook(
                lambda _, x: seen.append((x[0].mean(1).abs().max(), x[0].var(1, correction=0).mean()))
            )
    model(
        {"obs": torch.randint(256, (1, 2, 4, 84, 84), dtype=torch.uint8), "first": torch.ones(1, 2) > 0},
        torch.zeros(2, 0),
    )
    torch.testing.assert_close(torch.tensor(seen), torch.tensor([[0.0, 1]] * 4), atol=1e-3, rtol=0)


GRADIENTS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0)).index_fill_(
    0, torch.tensor([0, 7]), math.nan
)


def test_radam_is_torchs_and_skips_a_nan():
    model = nn.Linear(3, 1, bias=False)
    optimizer = make_optimizer(model, make_config(optimizer="radam", max_grad_norm=0, adam_beta2=0.99))
    weights = optimizer.weights.clone().requires_grad_()
    theirs = torch.optim.RAdam([weights], 0.01, (0.9, 0.99), 1e-6)
    for gradient in GRADIENTS:
        optimizer.gradient.copy_(gradient)
        optimizer.step(0.01)
        if gradient.isfinite().all():
            weights.grad = gradient
            theirs.step()
        torch.testing.assert_close(optimizer.weights, weights.detach())


def test_centred_rmsprop_divides_by_the_standard_deviation_and_skips_a_nan():
    settings = make_config(optimizer="centered_rmsprop", max_grad_norm=0, rmsprop_eps=0.1, rmsprop_decay=0.9)
    optimizer = make_optimizer(nn.Linear(3, 1, bias=False), settings)
    weights, mean, square = optimizer.weights.clone(), 0, 0
    for gradient in GRADIENTS:
        optimizer.gradient.copy_(gradient)
        optimizer.step(0.01)
        if gradient.isfinite().all():
            mean, square = 0.9 * mean + 0.1 * gradient, 0.9 * square + 0.1 * gradient**2
            weights -= 0.01 * gradient / (square - mean**2 + 0.1).sqrt()
        torch.testing.assert_close(optimizer.weights, weights)
