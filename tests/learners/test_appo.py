"""The whole APPO loss, and its gradient, against a step-by-step version of the formulas."""

import copy
import dataclasses
import statistics

import literal
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from helpers import make_config, random_trajectory
from torch.distributions import Categorical, Normal, kl_divergence
from user_envs import Nested

from asyncrl.core.errors import RunError
from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import agents_of
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.appo import Appo
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batch import Batch
from asyncrl.learners.metrics import UpdateLog
from asyncrl.ops.losses import adapt_kl_weight

ROLLOUT, WIDTH = 6, 4
HEADS = Spaces(Box(-1, 1, (3,)), MultiDiscrete([2, 3]))
BOX = Spaces(Box(-1, 1, (3,)), Box(-1, 1, (2,)))
NESTED = Spaces(Nested.observation_space, Nested.action_space, masked=True)


def build(spaces=HEADS, device="cpu", **settings):
    small = {"rollout": ROLLOUT, "batch_size": ROLLOUT * WIDTH, "encoder_mlp_layers": [8], "rnn_size": 5}
    plain = {"num_epochs": 1, "circular_buffer_size": 1, "action_init_gain": 1}
    algorithm = Appo(make_config(**small | plain | settings), spaces)
    model = algorithm.build_model()
    trajectory = random_trajectory(algorithm, model, WIDTH)
    model.place(device, algorithm.config.precision, trainable=True)
    return model, build_learner(algorithm, model, Communicator()), trajectory


def as_batch(trajectory, uses):
    rows = {name: torch.from_numpy(x) for name, x in trajectory.items()}
    state = rows.pop("state")
    return dataclasses.replace(Batch.of_trajectories(rows, state), uses=uses)


def loss_of(learner, batch):
    update = learner.new_update(batch, learner.schedule(batch))
    return learner.loss(update), update.metrics


def perturb(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)


def heads_of(parameters, spaces):
    if spaces is BOX:
        return [Normal(parameters[i], parameters[2 + i].exp()) for i in range(2)]
    return [Categorical(logits=parameters[:2]), Categorical(logits=parameters[2:])]


def log_prob(heads, action):
    return sum(head.log_prob(part) for head, part in zip(heads, action, strict=True))


def divergence(ps, qs):
    return sum(kl_divergence(p, q) for p, q in zip(ps, qs, strict=True))


def literal_loss(c, spaces, model, target, batch):
    x, impact, e = batch.timesteps, c.appo_form == "impact", c.ppo_clip_ratio
    parameters, values, _ = model(x, batch.state)
    anchors = target(x, batch.state)[0].detach() if impact else x["distribution"]
    shift, spread = 0, 1
    if c.normalize_returns:
        shift, spread = model.returns.mean.item(), model.returns.variance.item() ** 0.5

    def normalised(value):
        return min(max((value - shift) / spread, -5), 5) if c.normalize_returns else value

    steps = []
    for i in range(WIDTH):
        pis = [heads_of(parameters[t, i], spaces) for t in range(ROLLOUT)]
        olds = [heads_of(anchors[t, i], spaces) for t in range(ROLLOUT)]
        pi, old = ([log_prob(d[t], x["action"][t, i]).exp() for t in range(ROLLOUT)] for d in (pis, olds))
        mu = x["log_prob"][:-1, i].exp().tolist()
        live = [v * spread + shift for v in values[:, i].tolist()]
        rest = *(x[name][:-1, i].tolist() for name in ("reward", "terminated", "valid")), c.gamma, c.gae_lambda
        if c.with_vtrace:
            ratios = [p.item() / m for p, m in zip(old if impact else pi, mu, strict=True)]
            returns, advantages = literal.vtrace(live, *rest, ratios)
        else:
            returns, advantages = literal.gae(live if impact else [*x["value"][:-1, i].tolist(), live[-1]], *rest)
        for t in np.flatnonzero(x["valid"][:-1, i]):
            ratio = min(mu[t] / old[t].item(), 2) * pi[t] / mu[t] if impact else (pi[t] / mu[t]).clamp(0.05, 20)
            value, goal, before = values[t, i], normalised(returns[t]), normalised(x["value"][t, i].item())
            error = (value - goal) ** 2
            if c.ppo_clip_value:
                error = max(error, (before + (value - before).clamp(-c.ppo_clip_value, c.ppo_clip_value) - goal) ** 2)
            steps.append((ratio, advantages[t], error, pis[t], olds[t]))

    centre, scale = statistics.fmean(s[1] for s in steps) if c.center_advantages else 0, spread
    if c.normalize_advantages:
        centre, scale = statistics.fmean(s[1] for s in steps), statistics.pstdev(s[1] for s in steps)
    total = 0
    for ratio, advantage, error, pi, old in steps:
        advantage = (advantage - centre) / scale
        total -= min(ratio * advantage, ratio.clamp(1 - e if impact else 1 / (1 + e), 1 + e) * advantage)
        total += c.value_loss_coeff * error
        if c.exploration_loss == "entropy":
            total -= c.exploration_loss_coeff * sum(head.entropy() for head in pi)
        else:
            uniform = heads_of(torch.zeros(5), spaces)
            total += c.exploration_loss_coeff * (divergence(pi, uniform) + divergence(uniform, pi)) / 2
        if c.use_kl_loss:
            total += c.kl_loss_coeff * (divergence(old, pi) if impact else divergence(pi, old))
    return total / len(steps)


@pytest.mark.parametrize("form", ["impact", "clipped"])
@pytest.mark.parametrize(
    ("spaces", "settings"),
    [
        (HEADS, {}),
        (HEADS, {"use_rnn": True, "with_vtrace": True, "exploration_loss": "symmetric_kl", "ppo_clip_value": 0.1}),
        (HEADS, {"normalize_advantages": False, "normalize_returns": False, "kl_loss_coeff": 0.7, "gae_lambda": 1}),
        (HEADS, {"normalize_advantages": False, "center_advantages": True}),
        (HEADS, {"normalize_advantages": False, "center_advantages": False}),
        (BOX, {"with_vtrace": False, "normalize_advantages": False, "kl_loss_coeff": 0.3}),
        (BOX, {"use_rnn": True, "rnn_type": "lstm", "actor_critic_share_weights": True}),
    ],
)
def test_loss_and_gradient_match_the_formulas(form, spaces, settings):
    model, learner, trajectory = build(spaces, appo_form=form, exploration_loss_coeff=0.1, **settings)
    # The policy that acted, the target and the live one must all differ.
    perturb(model)
    loss_of(learner, as_batch(trajectory, uses=1))
    target, learner.updates = copy.deepcopy(model), 1
    perturb(model)

    loss, metrics = loss_of(learner, as_batch(trajectory, uses=2))
    expected = literal_loss(learner.config, spaces, model, target, as_batch(trajectory, uses=2))
    assert 0 < metrics["clip_fraction"] < 1
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-5)
    weights = list(model.parameters())
    gradients = torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def train(learner, trajectory, updates, learning_rate=1e-2):
    results = []
    for _ in range(updates):
        while not learner.ready():
            learner.add(agents_of(trajectory, slice(learner.free_capacity())))
        results.append(learner.update(learning_rate))
    return results


@pytest.mark.parametrize("reuse", [{}, {"circular_buffer_size": 2, "num_epochs": 4}])
def test_the_target_is_frozen_between_refreshes(reuse):
    _, learner, trajectory = build(target_update_every=3, **reuse)
    results = train(learner, trajectory, 13)
    assert [bool(r["kl"] == 0) for r in results] == [i % 3 == 0 for i in range(13)]
    assert learner.counters() == {"updates": 13, "target_updates": 5}


@pytest.mark.parametrize(("kl", "weight"), [(0.021, 3.0), (0.019, 2.0), (0.0051, 2.0), (0.0049, 1.0)])
def test_kl_weight_rule(kl, weight):
    assert adapt_kl_weight(torch.tensor(2.0), torch.tensor(kl), 0.01) == weight


@pytest.mark.parametrize(("kl_target", "weights"), [(1e-9, [1, 1.5, 2.25]), (1e3, [1, 0.5, 0.25]), (0, [1, 1, 1])])
def test_the_kl_weight_adapts_once_for_each_refresh(kl_target, weights):
    _, learner, trajectory = build(use_kl_loss=True, kl_target=kl_target, target_update_every=2)
    assert [r["kl_weight"].item() for r in train(learner, trajectory, 6)] == np.repeat(weights, 2).tolist()


def test_steps_past_the_lag_bound_are_not_trained_on():
    _, learner, trajectory = build(max_policy_lag=2)
    trajectory["policy_version"][:, 0] = 1
    valid = trajectory["valid"][:-1]
    results = train(learner, trajectory, 4)
    assert [r["trained_steps"] for r in results] == [valid.sum(), valid.sum(), valid[:, 0].sum(), 0]
    assert results[-1]["stale_fraction"] == 1
    assert results[-1]["grad_norm"] == 0


def test_invalid_rows_change_nothing():
    model, learner, trajectory = build()
    before = copy.deepcopy(model.state_dict())
    loss, _ = loss_of(learner, as_batch(trajectory, uses=1))
    model.load_state_dict(before)
    invalid = ~trajectory["valid"]
    assert invalid[:-1].any()
    trajectory["reward"][invalid], trajectory["log_prob"][invalid] = 1e6, -1e4
    assert loss_of(learner, as_batch(trajectory, uses=1))[0] == loss


@pytest.mark.parametrize("form", ["impact", "clipped"])
def test_a_batch_of_one_step_is_finite(form):
    _, learner, trajectory = build(appo_form=form, rollout=1, batch_size=1)
    for result in train(learner, trajectory, 4):
        assert all(value.isfinite() for value in result.values())


def test_a_nan_reaches_no_weight_or_statistic_and_ten_end_the_run():
    model, learner, trajectory = build()
    train(learner, trajectory, 2)
    before = copy.deepcopy((model.state_dict(), learner.state_dict()["optimizer"]))
    trajectory["reward"][:] = trajectory["obs"][:] = np.nan
    log = UpdateLog()
    for result in train(learner, trajectory, 9):
        log.add(result)
    assert log.read() == ({}, 0, 9)
    torch.testing.assert_close((model.state_dict(), learner.state_dict()["optimizer"]), before, rtol=0, atol=0)
    log.add(train(learner, trajectory, 1)[0])
    with pytest.raises(RunError, match="10 updates in a row"):
        log.read()


def test_a_restored_learner_continues_exactly():
    settings = {"use_kl_loss": True, "target_update_every": 3, "use_rnn": True, "update_mode": "eager"}
    model, learner, trajectory = build(**settings)
    train(learner, trajectory, 4)
    other_model, other, _ = build(**settings)
    other_model.load_state_dict(model.state_dict())
    other.load_state_dict(learner.state_dict())
    torch.testing.assert_close(train(other, trajectory, 4), train(learner, trajectory, 4), rtol=0, atol=0)


@pytest.mark.parametrize("rnn_type", ["gru", "lstm"])
def test_bf16_gives_nearly_the_fp32_gradient(rnn_type):
    gradients = []
    for precision in ("fp32", "bf16"):
        torch.manual_seed(0)
        model, learner, trajectory = build(NESTED, precision=precision, use_rnn=True, rnn_type=rnn_type)
        model.value_head.bias.data += 0.3  # at 0 it fits standardised returns, and its gradient is all cancellation
        loss_of(learner, as_batch(trajectory, uses=1))[0].backward()
        gradients.append([p.grad for p in model.parameters()])
    assert not all(map(torch.equal, *gradients))
    for exact, rounded in zip(*gradients, strict=True):
        assert (exact - rounded).norm() < 0.1 * exact.norm()
