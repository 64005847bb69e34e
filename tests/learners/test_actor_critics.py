"""IMPALA, A2C, A3C and PPO: each loss and its gradient against a step-by-step version of the formulas."""

import copy
import statistics

import literal
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import make_config, random_trajectory
from test_appo import BOX, HEADS, ROLLOUT, WIDTH, as_batch, heads_of, log_prob, loss_of, perturb
from torch import nn
from torch.nn import functional

from asyncrl.core.spaces import Spaces
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.base import make_algorithm
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.optim.elementwise import RmsProp


def build(algo, spaces, device="cpu", **settings):
    small = {"rollout": ROLLOUT, "batch_size": ROLLOUT * WIDTH, "num_envs": WIDTH, "num_workers": 1, "rnn_size": 5}
    plain = {"action_init_gain": 1, "normalize_input": False, "normalize_returns": False, "exploration_loss_coeff": 0.1}
    algorithm = make_algorithm(make_config(algo=algo, **small | plain | settings), spaces)
    model = algorithm.build_model()
    trajectory = random_trajectory(algorithm, model, WIDTH)
    return model, build_learner(algorithm, model.place(device, "fp32", True), Communicator()), trajectory


def literal_steps(c, spaces, model, batch, old_values=None):
    """For each valid step: its probability now and when acting, its advantage, squared error and entropy."""
    x = batch.timesteps
    parameters, values, _ = model(x, batch.state)
    for i in range(WIDTH):
        pis = [heads_of(parameters[t, i], spaces) for t in range(ROLLOUT)]
        pi = [log_prob(pis[t], x["action"][t, i]).exp() for t in range(ROLLOUT)]
        mu, v = x["log_prob"][:-1, i].exp().tolist(), (values if old_values is None else old_values)[:, i].tolist()
        rest = *(x[name][:-1, i].tolist() for name in ("reward", "terminated", "valid")), c.gamma, c.gae_lambda
        if c.algo == "impala":
            returns, advantages = literal.vtrace(v, *rest, [p.item() / m for p, m in zip(pi, mu, strict=True)])
        else:
            returns, advantages = literal.gae(v, *rest)
        for t in np.flatnonzero(x["valid"][:-1, i]):
            yield pi[t], mu[t], advantages[t], (values[t, i] - returns[t]) ** 2, sum(h.entropy() for h in pis[t])


def assert_same_loss(model, loss, expected):
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-5)
    gradients = (torch.autograd.grad(x, list(model.parameters())) for x in (loss, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("algo", ["impala", "a2c", "a3c"])
@pytest.mark.parametrize(("spaces", "settings"), [(HEADS, {}), (BOX, {"use_rnn": True, "rnn_type": "lstm"})])
def test_policy_gradient_losses(algo, spaces, settings):
    model, learner, trajectory = build(algo, spaces, **settings)
    perturb(model)
    c, batch = learner.config, as_batch(trajectory, uses=1)
    terms = [
        -advantage * pi.log() + c.value_loss_coeff * error - 0.1 * entropy
        for pi, _, advantage, error, entropy in literal_steps(c, spaces, model, batch)
    ]
    assert_same_loss(model, loss_of(learner, batch)[0], sum(terms) / (WIDTH if algo == "a3c" else len(terms)))


@pytest.mark.parametrize(("spaces", "settings"), [(HEADS, {}), (BOX, {}), (HEADS, {"use_rnn": True})])
def test_ppo_clips_against_the_acting_policy_with_advantages_fixed_before_its_epochs(spaces, settings):
    model, learner, trajectory = build("ppo", spaces, normalize_advantages=True, **settings)
    c, whole = learner.config, as_batch(trajectory, uses=1)
    old_values = model(whole.timesteps, whole.state)[1].detach()
    learner.add(trajectory)
    learner.source.next(learner)
    perturb(model)
    steps = list(literal_steps(c, spaces, model, whole, old_values))
    centre, scale = statistics.fmean(s[2] for s in steps), statistics.pstdev(s[2] for s in steps)
    total = 0
    for pi, mu, advantage, error, entropy in steps:
        advantage = (advantage - centre) / scale
        total -= min(pi / mu * advantage, (pi / mu).clamp(1 - c.ppo_clip_ratio, 1 + c.ppo_clip_ratio) * advantage)
        total += c.value_loss_coeff * error - 0.1 * entropy
    loss, metrics = loss_of(learner, learner.source.next(learner))
    assert 0 < metrics["clip_fraction"] < 1
    assert_same_loss(model, loss, total / len(steps))


@pytest.mark.parametrize(("use_rnn", "sizes"), [(False, [8, 8, 8]), (True, [12, 6, 6])])
def test_each_ppo_epoch_has_every_row_once_in_a_new_order(use_rnn, sizes):
    _, learner, trajectory = build("ppo", HEADS, batch_size=10, num_epochs=2, use_rnn=use_rnn)
    learner.add(trajectory)
    epochs = [[learner.source.next(learner).timesteps["reward"].flatten().tolist() for _ in sizes] for _ in range(2)]
    assert not learner.ready()
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        assert [len(minibatch) for minibatch in epoch] == sizes
        assert sorted(np.concatenate(epoch)) == sorted(trajectory["reward"][:-1].ravel())


@pytest.mark.parametrize("algo", ["impala", "a2c", "a3c", "ppo"])
def test_equal_advantages_or_one_sample_stay_finite(algo):
    _, learner, trajectory = build(algo, HEADS, normalize_advantages=True)
    trajectory["valid"][:] = False
    trajectory["valid"][0, 0] = True
    learner.add(trajectory)
    metrics = learner.update(1e-3)
    assert all(x.isfinite() for x in metrics.values()) and not metrics["skipped"]


def test_rmsprop_has_its_epsilon_inside_the_root_and_skips_a_nan():
    model = nn.Linear(3, 1, bias=False)
    optimizer = RmsProp(model, make_config(max_grad_norm=0, rmsprop_eps=0.1, rmsprop_decay=0.9))
    weights, square = optimizer.weights.clone(), 0
    for gradient in torch.tensor([[1.0, -2, 0], [1, np.nan, np.inf], [0.5, 3, 0]]):
        optimizer.gradient.copy_(gradient)
        optimizer.step(0.01)
        if gradient.isfinite().all():
            square = 0.9 * square + 0.1 * gradient**2
            weights -= 0.01 * gradient / (square + 0.1).sqrt()
        torch.testing.assert_close(model.weight[0].detach(), weights)
    assert optimizer.state_dict()["steps"] == 2


def encoder_of(side, **settings):
    spaces = Spaces(Box(0, 255, (4, side, side), np.uint8), Discrete(6))
    return make_algorithm(make_config("atari", preset="reference", **settings), spaces).build_model().towers[0].encoder


def test_the_42x42_net_has_the_published_layers():
    expected = (16 * 4 * 4 * 4 + 16) + (32 * 16 * 4 * 4 + 32) + (256 * 32 * 11 * 11 + 256)
    assert sum(p.numel() for p in encoder_of(42).parameters()) == expected


def test_impalas_resnet_matches_plain_layers():
    encoder = encoder_of(21, algo="impala").images[0]
    twin, pixels = copy.deepcopy(encoder), torch.randint(256, (2, 4, 21, 21), dtype=torch.uint8)
    convolutions = [m for m in twin.modules() if isinstance(m, nn.Conv2d)]
    assert [c.out_channels for c in convolutions] == [16] * 5 + [32] * 10
    x, layers = pixels / 255, iter(convolutions)
    for _ in range(3):
        x = functional.max_pool2d(next(layers)(x), 3, 2, 1)
        for _ in range(2):
            inner = next(layers)(x.relu())
            x = x + next(layers)(inner.relu())
    expected, result = twin.dense(x.relu().permute(0, 2, 3, 1).flatten(1)).sum(), encoder(pixels).sum()
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(y, list(m.parameters())) for y, m in ((result, encoder), (expected, twin)))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shape", [(2, 20, 24, 3), (2, 3, 20, 24)])
def test_a_stack_of_colour_frames_is_one_image_with_more_channels(shape):
    spaces = Spaces(Box(0, 255, shape, np.uint8), Discrete(2))
    model = make_algorithm(make_config("pixels"), spaces).build_model()
    frames = torch.randint(256, (2, 3, 20, 24), dtype=torch.uint8)
    [image], _ = model.inputs({"obs": (frames if shape[1] == 3 else frames.movedim(1, 3))[None, None]})
    assert torch.equal(image[0], frames.flatten(0, 1))
    assert model.towers[0].encoder([image], None).shape == (1, 256)
