import copy
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from helpers import make_config, random_trajectory
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from user_envs import Nested

from asyncrl.core.spaces import Spaces
from asyncrl.envs.probe import probe
from asyncrl.envs.registry import find_env_spec
from asyncrl.learners.appo import Appo
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.optim.elementwise import Adam
from asyncrl.models.cores import GRU, LSTM
from asyncrl.models.distributions import DistributionMaker
from asyncrl.models.encoders import ImageEncoder, Inputs
from asyncrl.models.layers import convolution, dense
from asyncrl.models.normalizer import Normalizer
from asyncrl.ops.statistics import explained_variance

all_reduce = Communicator().all_reduce


def assert_same_function(ours, theirs, our_weights, their_weights):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    direction = torch.randn_like(ours)
    gradients = torch.autograd.grad(ours, our_weights, direction), torch.autograd.grad(theirs, their_weights, direction)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("core_class", "cell_class"), [(GRU, nn.GRUCell), (LSTM, nn.LSTMCell)])
def test_cores_match_torchs_cells_and_reset_on_first_timesteps(core_class, cell_class):
    core, cell = core_class(3, 4), cell_class(3, 4)
    ours = [core.from_input.weight, core.from_state.weight, core.from_input.bias, core.from_state.bias]
    theirs = [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh]
    for a, b in zip(ours, theirs, strict=True):
        a.data.copy_(b.data)
    x, start = torch.randn(7, 5, 3, requires_grad=True), torch.randn(5, core.state_size, requires_grad=True)
    first = torch.rand(7, 5) < 0.3
    outputs, last = core(x, first, start)

    expected, state = [], start
    for t in range(7):
        state = torch.where(first[t, :, None], 0, state)
        state = cell(x[t], state) if core_class is GRU else torch.cat(cell(x[t], state.chunk(2, -1)), -1)
        expected.append(state[:, :4])
    results = torch.cat((*outputs, last), -1), torch.cat((*expected, state), -1)
    assert_same_function(*results, [x, start, *ours], [x, start, *theirs])
    with torch.no_grad():
        torch.testing.assert_close(core(x, first, start), (outputs, last), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_a_wide_layer_adds_the_plain_gradient_to_the_one_that_is_there(shape):
    layer, x = dense(512, 256, 1.0), torch.randn(*shape, 512, requires_grad=True)
    tensors = x, layer.weight, layer.bias
    expected = torch.autograd.grad(nn.functional.linear(*tensors).relu().square().sum(), tensors)
    for tensor in tensors:
        tensor.grad = torch.ones_like(tensor)
    outputs = layer(x)
    assert "AddsInPlace" in outputs.grad_fn.name()
    outputs.relu_().square().sum().backward()
    torch.testing.assert_close([t.grad - 1 for t in tensors], list(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("nonlinearity", ["relu", "elu"])
def test_the_chunked_image_encoder_matches_plain_layers(nonlinearity):
    leaf = Spaces(Box(0, 255, (40, 48, 3), np.uint8), Discrete(2)).obs_leaves[0]
    encoder = ImageEncoder(leaf, make_config("pixels", nonlinearity=nonlinearity))
    pixels = torch.randint(256, (70, 40, 48, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    plain = nn.Sequential(*encoder.convolutions)((pixels.float().contiguous() - 64) / 48)
    expected = encoder.dense(plain.permute(0, 2, 3, 1).flatten(1))
    weights = list(encoder.parameters())
    assert_same_function(encoder(pixels), expected, weights, weights)
    with torch.no_grad():
        torch.testing.assert_close(encoder(pixels), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(4, 40, 48), (3, 2, 40, 48), (3, 40, 48, 2)])
def test_motion_gain_multiplies_each_frames_difference_from_the_stacks_mean(shape):
    spaces, config = Spaces(Box(0, 255, shape, np.uint8), Discrete(2)), make_config("pixels", motion_gain=5)
    encoder, inputs = ImageEncoder(spaces.obs_leaves[0], config), Inputs(spaces, config)
    pixels = torch.randint(256, (1, 5, *shape), dtype=torch.uint8)
    still = pixels.float().mean(2, keepdim=True)
    [prepared], _ = inputs({"obs": (still + 5 * (pixels - still) - 64) / 48})
    expected = encoder.dense(nn.Sequential(*encoder.convolutions)(prepared).permute(0, 2, 3, 1).flatten(1))
    weights = list(encoder.parameters())
    assert_same_function(encoder(*inputs({"obs": pixels})[0]), expected, weights, weights)


@pytest.mark.parametrize("shape", [(40, 48, 3), (2, 40, 48, 3)])
def test_colours_are_magnified_and_each_patchs_mean_is_dimmed(shape):
    spaces = Spaces(Box(0, 255, shape, np.uint8), Discrete(2))
    config = make_config("pixels", nonlinearity="elu", color_gain=4, patch_mean_gain=0.1)
    encoder, inputs = ImageEncoder(spaces.obs_leaves[0], config), Inputs(spaces, config)
    pixels = torch.randint(256, (1, 70, *shape), dtype=torch.uint8)
    grey = pixels.float().mean(-1, keepdim=True)
    [prepared], _ = inputs({"obs": (grey + 4 * (pixels - grey) - 64) / 48})
    patches = prepared.unfold(2, 8, 4).unfold(3, 8, 4)
    mean = patches.mean((4, 5), keepdim=True)
    first, *rest = encoder.convolutions
    x = torch.einsum("ncyxij,ocij->noyx", patches - mean + 0.1 * mean, first.weight) + first.bias[:, None, None]
    expected = encoder.dense(nn.Sequential(*rest)(x).permute(0, 2, 3, 1).flatten(1))
    weights = list(encoder.parameters())
    assert_same_function(encoder(*inputs({"obs": pixels})[0]), expected, weights, weights)


def test_the_benchmark_networks_have_the_published_sizes():
    doom = Appo(make_config("doom", preset="benchmark"), probe(find_env_spec("doom_battle", {})).spaces)
    pong = Appo(make_config("pixels", preset="benchmark"), Spaces(Box(0, 255, (4, 84, 84), np.uint8), Discrete(6)))
    assert [sum(p.numel() for p in a.empty_model().parameters()) for a in (doom, pong)] == [3_096_438, 1_687_719]


@pytest.mark.parametrize(
    "shape", [(16, 16), (16, 300, 1), (35, 35, 4), (36, 36, 3), (51, 51), (52, 52), (1, 64, 64), (7, 7, 3), ()]
)
@pytest.mark.parametrize("architecture", ["convnet_small", "convnet_pooled", "convnet_atari"])
def test_any_box_gets_an_encoder(shape, architecture):
    config = make_config("pixels", rollout=2, encoder_conv_architecture=architecture)
    algorithm = Appo(config, Spaces(Box(0, 255, shape, np.uint8), Discrete(2)))
    assert np.ptp(random_trajectory(algorithm, algorithm.build_model(), 3)["value"]) > 0


def test_every_leaf_and_the_previous_step_reach_the_model():
    spaces = Spaces(Nested.observation_space, Nested.action_space)
    algorithm = Appo(make_config("pixels", rollout=2, use_prev_action_reward=True), spaces)
    model = algorithm.build_model()
    timesteps = {name: torch.from_numpy(x) for name, x in random_trajectory(algorithm, model, 4).items()}
    state = timesteps.pop("state")
    timesteps["prev_action"], timesteps["prev_reward"] = timesteps["action"], timesteps["reward"]
    for name in (*(leaf.name for leaf in spaces.obs_leaves), "prev_action", "prev_reward"):
        assert not torch.equal(
            model(timesteps | {name: timesteps[name].flip(0, 1)}, state)[1], model(timesteps, state)[1]
        ), name


def test_a_bf16_actor_stays_close_to_fp32():
    spaces = Spaces(Nested.observation_space, Nested.action_space)
    algorithm = Appo(make_config("doom", rollout=8, action_init_gain=1), spaces)
    model = algorithm.build_model()
    exact = random_trajectory(algorithm, model, 4)
    rounded = random_trajectory(algorithm, model.place("cpu", "bf16", trainable=False), 4)
    assert 0 < np.abs(exact["distribution"] - rounded["distribution"]).max() < 0.05


def test_distributions_match_torchs():
    make = DistributionMaker(Spaces(Discrete(2), Tuple([Box(-1, 1, (2,)), MultiDiscrete([2, 4])])))
    p, q = torch.randn(5, 10, requires_grad=True), torch.randn(5, 10)
    ours, other = make(p, None), make(q, None)
    action = ours.sample(torch.Generator().manual_seed(0)).detach()

    def heads(x):
        normals = [Normal(x[:, 6 + i], x[:, 8 + i].exp()) for i in range(2)]
        return [Categorical(logits=x[:, :2]), Categorical(logits=x[:, 2:6]), *normals]

    expected = [
        sum(head.log_prob(action[:, i]) for i, head in enumerate(heads(p))),
        sum(head.entropy() for head in heads(p)),
        sum(map(kl_divergence, heads(p), heads(q))),
    ]
    results = [ours.log_prob(action), ours.entropy(), ours.kl(other)]
    assert_same_function(torch.stack(results), torch.stack(expected), [p], [p])
    assert torch.equal(ours.mode(), torch.stack([head.mode for head in heads(p)], -1))


def test_samples_follow_the_distribution():
    make = DistributionMaker(Spaces(Discrete(2), Tuple([MultiDiscrete([2, 3]), Box(-1, 1, (1,))])))
    parameters = torch.tensor([0.9, 0.1, 0.2, 0.3, 0.5, math.exp(3), 2]).log()
    samples = make(parameters.expand(40_000, -1), None).sample(torch.Generator().manual_seed(0))
    frequencies = torch.cat([samples[:, i].long().bincount() for i in range(2)]) / 40_000
    torch.testing.assert_close(frequencies, parameters[:5].exp(), atol=0.01, rtol=0)
    assert (samples[:, 2].mean(), samples[:, 2].std()) == pytest.approx((3, 2), abs=0.05)


def test_masks_apply_to_samples_probabilities_and_entropy():
    logits = torch.tensor([1.0, 50.0, 1.0, 50.0]).expand(200, -1)
    policy = DistributionMaker(Spaces(Discrete(2), Discrete(4)))(logits, torch.tensor([True, False, True, False]))
    samples = policy.sample(torch.Generator().manual_seed(0))
    assert set(samples.flatten().tolist()) == {0, 2}
    torch.testing.assert_close(policy.entropy(), torch.full((200,), math.log(2)))
    torch.testing.assert_close(policy.log_prob(samples), -policy.entropy())
    assert policy.symmetric_kl_from_uniform().abs().max() < 1e-6


def test_the_normalizer_keeps_the_statistics_of_all_valid_timesteps():
    normalizer, seen = Normalizer((3,)), []
    for shift, valid_fraction in ((100, 0.0), (1000, 0.7), (1003, 0.3), (0, 0.0), (990, 1.0)):
        x, valid = torch.randn(6, 5, 3) + shift, torch.rand(6, 5) < valid_fraction
        normalizer.update(x, valid, all_reduce)
        seen.append(x[valid].double())
    seen = torch.cat(seen)
    torch.testing.assert_close(normalizer.mean, seen.mean(0))
    torch.testing.assert_close(normalizer.variance, seen.var(0, correction=0))
    torch.testing.assert_close(normalizer.denormalize(normalizer(x)), x)
    assert normalizer(torch.zeros(3)).tolist() == [-5] * 3


def test_explained_variance():
    targets, valid = torch.tensor([[0.0, 2.0, 4.0, 99.0]]), torch.tensor([[True, True, True, False]])
    assert explained_variance(targets / 2, targets, valid, all_reduce) == pytest.approx(0.75)


@pytest.mark.parametrize(("max_grad_norm", "decay"), [(0, 0), (0.5, 0), (0.5, 2)])
def test_flat_adam_matches_torchs_and_skips_a_nan(max_grad_norm, decay):
    model = nn.Sequential(convolution(3, 4, 3, 1, 0, 1.0), nn.Flatten(), dense(16, 2, 1.0))
    twin = copy.deepcopy(model)
    moments = {"adam_eps": 1e-3, "adam_beta1": 0.8, "adam_beta2": 0.999}
    ours = Adam(model, make_config(max_grad_norm=max_grad_norm, weight_decay=decay, **moments))
    theirs = torch.optim.AdamW(twin.parameters(), lr=0.01, eps=1e-3, betas=(0.8, 0.999), weight_decay=decay)
    for _ in range(5):
        x = torch.randn(6, 3, 4, 4)
        theirs.zero_grad()
        for net in (model, twin):
            net(x).square().sum().backward()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), max_grad_norm or math.inf)
        theirs.step()
        torch.testing.assert_close(ours.step(0.01), norm)
    ours.gradient[0] = math.nan
    ours.step(0.01)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
