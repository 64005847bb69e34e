"""Each Q learner's whole loss, from trajectories to gradients, against a step-by-step version of its formula."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import Q_REPLAY_ALGORITHMS, make_config, random_trajectory, rollouts_of

from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import input_fields
from asyncrl.extensions.stages import build_learner
from asyncrl.learners.base import make_algorithm
from asyncrl.learners.communicator import Communicator
from asyncrl.learners.data.batch import Batch
from asyncrl.learners.target_network import TargetNetwork
from asyncrl.models.q_network import QNetwork
from asyncrl.ops import q_learning

ROLLOUT, WIDTH, ROLLOUTS, ITEMS = 2, 3, 10, 8
SPACES = Spaces(Dict(a=Box(-1, 1, (3,)), b=Discrete(2)), MultiDiscrete([2, 3]), masked=True)
PICTURES = Spaces(Dict(a=Box(0, 255, (16, 16, 3), np.uint8), b=Box(-1, 1, (2,))), MultiDiscrete([2, 3]), masked=True)
SMALL = {"rollout": ROLLOUT, "num_envs": WIDTH, "encoder_mlp_layers": [6], "rnn_size": 4, "action_init_gain": 1}
SMALL |= {"gamma": 0.9, "serial_mode": True, "huber_delta": 1, "nonlinearity": "tanh"}
REPLAY = {"replay_capacity": 600, "replay_start": 0, "value_rescaling": False, "sequence_length": 1, "burn_in": 0}
REPLAY |= {"sequence_overlap": 0, "num_atoms": 7, "v_min": -3, "v_max": 3, "num_quantiles": 3}
SEQUENCES = {"use_rnn": True, "sequence_length": 4, "sequence_overlap": 2, "burn_in": 3}
EVERY_PART = SEQUENCES | {"n_step": 3, "prioritized": True, "value_rescaling": True, "dueling": True, "noisy": True}
EVERY_PART |= {"q_head_layers": [5], "epsilon_start": 0.5, "epsilon_final": 0.5}


def build(algo, spaces=SPACES, device="cpu", **settings):
    settings = SMALL | (REPLAY if algo != "pqn" else {}) | settings
    settings.setdefault("batch_size", ITEMS * settings.get("sequence_length", 1))
    algorithm = make_algorithm(make_config(algo=algo, **settings), spaces)
    model = algorithm.build_model()
    stream = random_trajectory(algorithm, model, WIDTH, rollouts=ROLLOUTS)
    stream["prev_action"][1:], stream["prev_reward"][1:] = stream["action"][:-1], stream["reward"][:-1]
    model.place(device, algorithm.config.precision, trainable=True)
    return model, build_learner(algorithm, model, Communicator()), stream


def target_network(learner):
    return next((part.network for part in learner.recipe.stateful_parts if isinstance(part, TargetNetwork)), None)


def perturb(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)


def h(x):
    return x.sign() * ((x.abs() + 1).sqrt() - 1) + 0.001 * x


def h_inverse(y):
    return y.sign() * ((((1 + 4 * 0.001 * (y.abs() + 1 + 0.001)).sqrt() - 1) / (2 * 0.001)) ** 2 - 1)


def huber(d, threshold):
    return d**2 / 2 if not threshold or abs(d) <= threshold else threshold * (abs(d) - threshold / 2)


class Literal:
    """One env's rows, through one network, a row at a time. Rows before the stream's start are blank."""

    def __init__(self, network, config, stream, env):
        self.network, self.c, self.stream, self.env = network, config, stream, env
        self.h, self.h_inverse = (h, h_inverse) if config.value_rescaling else (lambda x: x, lambda x: x)

    def at(self, name, t):
        value = self.stream[name][max(t, 0), self.env]
        return value if t >= 0 else np.zeros_like(value)

    def run(self, start, stop, state, burn_in=0):
        self.features = {}
        for t in range(start, stop):
            row = {name: torch.tensor(self.at(name, t))[None, None] for name in input_fields(SPACES)}
            features, state = self.network(row, state.detach() if t == start + burn_in else state)
            self.features[t] = features[0, 0]
        return self

    def legal(self, t):
        mask = self.at("action_mask", t)
        return [3 * i + j for i in range(2) for j in range(3) if mask[i] and mask[2 + j]]

    def action(self, t):
        first, second = self.at("action", t)
        return int(3 * first + second)

    def _stream(self, stream, x):
        hidden, last = stream
        for layer in (*hidden, last):
            if hasattr(layer, "noise"):
                u, z = layer.noise[: len(x)], layer.noise[len(x) :]
                x = (layer.weight + layer.weight_sigma * torch.outer(z, u)) @ x + layer.bias + layer.bias_sigma * z
            else:
                x = layer(x)
        return x

    def outputs(self, t, level=None):
        """[N, actions]"""
        network, x = self.network, self.features[t]
        if level is not None:
            x = x * network.embedding(torch.tensor([math.cos(math.pi * i * level) for i in range(1, 65)])).relu()
        outputs = self._stream(network.advantage, x).reshape(-1, 6)
        if self.c.dueling:
            outputs = self._stream(network.state_value, x)[:, None] + outputs - outputs.mean(1, keepdim=True)
        return outputs.double()

    def atoms(self):
        low, high = (self.h(torch.tensor(v, dtype=torch.float64)) for v in (self.c.v_min, self.c.v_max))
        return self.h_inverse(torch.linspace(low, high, self.c.num_atoms, dtype=torch.float64))

    def q(self, t, levels=None):
        """For each legal action."""
        if self.c.distributional == "c51":
            values = self.atoms() @ self.outputs(t).softmax(0)
        else:
            draws = [None] if levels is None else levels
            values = sum(self.h_inverse(self.outputs(t, level)[0]) for level in draws) / len(draws)
        return {a: values[a] for a in self.legal(t)}


def soft(q, c):
    values = torch.stack(list(q.values()))
    weights = (c.dpp_eta * values).exp()
    forms = {"softmax": (weights * values).sum() / weights.sum(), "logsumexp": weights.sum().log() / c.dpp_eta}
    return forms.get(c.dpp_form, values.max())


def softmax(q, tau):
    weights = {a: ((value - max(q.values())) / tau).exp() for a, value in q.items()}
    return {a: weight / sum(weights.values()) for a, weight in weights.items()}


def munchausen(c, reward, g, a, now, later, next_returns):
    tau, pi_now, pi_later = c.munchausen_tau, softmax(now, c.munchausen_tau), softmax(later, c.munchausen_tau)
    y = reward + c.munchausen_alpha * (tau * pi_now[a].log()).clamp(c.munchausen_clip, 0)
    return y + g * sum(p * (next_returns[b] - tau * p.log()) for b, p in pi_later.items() if p > 0)


def step_loss(c, online, target, t, stop, levels, explored):
    """The loss of step t, and the error that sets its priority. `stop` is the last row that the item has."""
    reward, m, ended = 0.0, 0, False
    while m < c.n_step and t + m < stop and online.at("valid", t + m) and not ended:
        reward, ended, m = (
            reward + c.gamma**m * float(online.at("reward", t + m)),
            online.at("terminated", t + m),
            m + 1,
        )
    g, after, a = 0.0 if ended else c.gamma**m, t + m, online.action(t)
    own_levels, target_levels, choosing_levels = levels[0], levels[1], levels[-1]
    if c.algo == "btr":
        now = {action: q.detach() for action, q in online.q(t, own_levels).items()}
    else:
        now = target.q(t, choosing_levels)  # Munchausen's third draw is for the present state
    choosing = (online if c.double_q else target).q(after, choosing_levels)
    best = explored if c.algo == "sarsa" else max(choosing, key=choosing.get)
    assert best in choosing

    if c.distributional == "c51":
        z, p = online.atoms().tolist(), target.outputs(after).softmax(0)[:, best].tolist()
        moved = [min(max(reward + g * atom, z[0]), z[-1]) for atom in z]
        mass = [sum(np.interp(x, z, hat) * share for x, share in zip(moved, p, strict=True)) for hat in np.eye(len(z))]
        assert sum(mass) == pytest.approx(1)
        loss = -(torch.tensor(mass) * online.outputs(t).log_softmax(0)[:, a]).sum()
        return loss, loss
    if c.distributional == "iqn":
        quantiles = [online.h_inverse(target.outputs(after, tau)[0]) for tau in target_levels]
        if c.algo in ("munchausen", "btr"):
            later = target.q(after, target_levels)
            ys = [online.h(munchausen(c, reward, g, a, now, later, z)) for z in quantiles]
        else:
            ys = [online.h(reward + g * z[best]) for z in quantiles]
        loss = 0
        for tau in own_levels:
            errors = [y - online.outputs(t, tau)[0, a] for y in ys]
            loss += sum(abs(tau - float(d < 0)) * huber(d, 1) for d in errors) / len(errors)
        return loss, loss

    later = target.q(after)
    y = reward + g * later[best]
    gap_now = max(now.values()) - now[a]
    gap_later = 0 if ended else max(later.values()) - later[a] if a in later else math.inf
    if c.algo == "al":
        y = y - c.gap_weight * gap_now
    elif c.algo in ("pal", "double_pal"):
        y = y - c.gap_weight * min(gap_now, gap_later)
    elif c.algo == "dpp":
        y = now[a] + reward + g * soft(later, c) - soft(now, c)
    elif c.algo in ("munchausen", "btr"):
        y = munchausen(c, reward, g, a, now, later, later)
    y = online.h(y)
    if c.algo == "residual_dqn":
        y.register_hook(lambda gradient: c.residual_grad_scale * gradient)
    error = y - online.outputs(t)[0, a]
    return huber(error, c.huber_delta), error


def assert_same_gradients(model, loss, expected):
    torch.testing.assert_close(loss.double(), expected, rtol=1e-4, atol=1e-5)
    ours, literal = (torch.autograd.grad(x, list(model.parameters())) for x in (loss, expected))
    assert any(gradient.abs().max() > 1e-3 for gradient in literal)
    torch.testing.assert_close(ours, literal, rtol=1e-3, atol=2e-5)


CASES = [
    *((algo, {"use_rnn": False}) for algo in Q_REPLAY_ALGORITHMS),
    *((algo, EVERY_PART) for algo in Q_REPLAY_ALGORITHMS),
    *(("dpp", {"dpp_form": form, "dpp_eta": 2.5}) for form in ("softmax", "logsumexp", "greedy")),
    ("residual_dqn", {"residual_grad_scale": 0.3, "huber_delta": 0, "n_step": 2}),
    ("double_pal", {"n_step": 4, "gap_weight": 0.5}),
    ("munchausen", {"munchausen_tau": 0.7, "munchausen_alpha": 0.6, "munchausen_clip": -0.9, "n_step": 2}),
    ("munchausen", {"munchausen_tau": 0.7, "distributional": "iqn"}),
    ("btr", {"munchausen_tau": 0.7, "value_rescaling": True}),
    ("btr", {"distributional": "none"}),
    ("sarsa", {"distributional": "c51"}),
    ("rainbow", {"distributional": "iqn"}),
    ("r2d2", SEQUENCES | {"stored_state": False, "huber_delta": 0}),
    ("r2d2", SEQUENCES | {"use_rnn": False, "match_rnn_parameters": True, "prioritized": False}),
    ("dqn", {"use_rnn": True, "stored_state": False, "n_step": 3}),
]


@pytest.mark.parametrize(("algo", "settings"), CASES, ids=lambda x: x if isinstance(x, str) else len(x))
def test_the_loss_its_gradient_and_the_priorities_match_the_formula(algo, settings, monkeypatch):
    model, learner, stream = build(algo, **settings)
    c, target = learner.config, target_network(learner) or model
    states = np.random.default_rng(1).normal(size=(ROLLOUTS, WIDTH, model.state_size)).astype(np.float32)
    for slot in rollouts_of(stream, ROLLOUT, states):
        learner.add(slot)
    learner.load_state_dict(learner.state_dict() | {"updates": 1, "target_updates": 1})  # so that no refresh is due
    perturb(model)
    model.draw_noise(None)
    levels, explored, draw, explore = [], [], QNetwork._levels, q_learning.epsilon_greedy
    monkeypatch.setattr(QNetwork, "_levels", lambda *x: levels.append(draw(*x)) or levels[-1])
    monkeypatch.setattr(q_learning, "epsilon_greedy", lambda *x: explored.append(explore(*x)) or explored[-1])
    held = learner.source.replay.held()
    if c.prioritized:
        learner.source.replay.update_priorities(learner.source.replay.sample(30, 0).items, np.linspace(0.1, 3, 30))
    chances = learner.source.replay.tree.leaves[learner.source.replay.leaves(held)]
    sample = learner.source.replay.sample(ITEMS, 0.7)
    rows, steps = ({name: torch.from_numpy(x) for name, x in part.items()} for part in sample[1:])
    update = learner.new_update(Batch(rows, steps, steps.get("state", torch.zeros(ITEMS, model.state_size))))
    loss, priorities, metrics = learner.loss(update), update.priorities, update.metrics

    chance = learner.source.replay.tree.leaves[learner.source.replay.leaves(sample.items)] / chances.sum()
    weights = (len(chances) * chance) ** -0.7
    padding, total, count = math.ceil(c.burn_in / ROLLOUT) * ROLLOUT, 0, 0
    for b, (env, number) in enumerate(zip(*sample.items, strict=True)):
        start = number * (c.sequence_length - c.sequence_overlap) - padding
        first = start + c.burn_in
        stop = first + max(c.sequence_length, c.n_step)
        stored = c.stored_state and start >= 0
        state = torch.tensor(states[start // ROLLOUT, env])[None] if stored else torch.zeros(1, model.state_size)
        nets = [Literal(net, c, stream, env).run(start, stop + 1, state, c.burn_in) for net in (model, target)]
        errors = []
        for k, t in enumerate(range(first, first + c.sequence_length)):
            if nets[0].at("valid", t):
                drawn = [x[k, b].tolist() for x in levels] or [None] * 3
                own, error = step_loss(c, *nets, t, stop, drawn, explored and int(explored[0][k, b]))
                total, count = total + own * weights[b] / weights.max(), count + 1
                errors.append(abs(error.item()))
        if c.prioritized:
            assert priorities[b].item() == pytest.approx(0.9 * max(errors) + 0.1 * np.mean(errors), rel=1e-3, abs=1e-5)
    assert metrics["trained_steps"] == count
    assert_same_gradients(model, loss, total / count)


@pytest.mark.parametrize("settings", [{}, {"use_rnn": True, "value_rescaling": True, "dueling": True}], ids=str)
def test_pqn_regresses_on_the_lambda_return(settings):
    rows = ROLLOUT * ROLLOUTS
    *_, stream = build("pqn", **settings | {"normalize_input": False})
    model, learner, _ = build("pqn", rollout=rows, batch_size=rows * WIDTH, normalize_input=False, **settings)
    learner.add(stream)
    c, loss, total = learner.config, learner.loss(learner.new_update(learner.source.next(learner))), 0
    assert model.inputs.rewards.shift == 0 and model.inputs.rewards.scale != 1
    for env in range(WIDTH):
        net = Literal(model, c, stream, env).run(0, rows + 1, torch.from_numpy(stream["state"][env, None]))
        best = [*stream["value"][:-1, env].tolist(), max(net.q(rows).values()).item()]

        def lambda_return(t, net=net, best=best):
            goes_on = t + 1 < rows and net.at("valid", t + 1)
            after = 0.65 * lambda_return(t + 1) + 0.35 * best[t + 1] if goes_on else best[t + 1]
            reward = float(net.at("reward", t)) / model.inputs.rewards.scale.item()
            return reward + (0 if net.at("terminated", t) else 0.9 * after)

        for t in np.flatnonzero(stream["valid"][:-1, env]):
            total += huber(net.h(torch.tensor(lambda_return(t))) - net.outputs(t)[0, net.action(t)], 1)
    assert_same_gradients(model, loss, total / stream["valid"][:-1].sum())


def test_first_priorities_are_the_errors_of_the_actors_values():
    _, learner, stream = build("r2d2", **SEQUENCES | {"burn_in": 0, "n_step": 1, "value_rescaling": True})
    for slot in rollouts_of(stream, ROLLOUT):
        learner.add(slot)
    x = {name: torch.from_numpy(stream[name]).double() for name in ("reward", "terminated", "value", "q")}
    errors = (h(x["reward"][:-1] + 0.9 * (1 - x["terminated"][:-1]) * x["value"][1:]) - h(x["q"][:-1])).abs().numpy()
    held = learner.source.replay.held()
    assert len(held.envs) == 8 * WIDTH
    for env, number, leaf in zip(*held, learner.source.replay.leaves(held), strict=True):
        own = errors[2 * number : 2 * number + 4, env][stream["valid"][2 * number : 2 * number + 4, env]]
        assert learner.source.replay.tree.leaves[leaf] == pytest.approx(
            (0.9 * own.max() + 0.1 * own.mean()) ** 0.9, rel=1e-4
        )


def test_the_target_network_is_a_copy_from_the_last_refresh():
    model, learner, stream = build("dqn", target_update_every=3)
    for slot in rollouts_of(stream, ROLLOUT):
        learner.add(slot)
    history = []
    for update in range(7):
        history.append({name: x.clone() for name, x in model.state_dict().items()})
        learner.update(0.01)
        torch.testing.assert_close(target_network(learner).state_dict(), history[update // 3 * 3], rtol=0, atol=0)
    assert learner.counters()["target_updates"] == 3


@pytest.mark.parametrize("algo", ["rainbow", "iqn", "r2d2"])
def test_bf16_gives_nearly_the_loss_of_fp32(algo):
    losses = []
    for precision in ("fp32", "bf16"):
        torch.manual_seed(0)
        _, learner, stream = build(algo, PICTURES, precision=precision, **EVERY_PART)
        for slot in rollouts_of(stream, ROLLOUT):
            learner.add(slot)
        losses.append(learner.update(1e-3)["loss"].item())
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.1)
