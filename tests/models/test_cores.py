"""minGRU, the transformer, stacks of cores and a user's core."""

import copy

import pytest
import torch
from helpers import QUICK, make_config, plan_run
from torch import nn

import asyncrl
from asyncrl.models.core_factory import make_core

INPUTS, SIZE, WINDOW = 3, 8, 4


def build(rnn_type, **settings):
    torch.manual_seed(0)
    config = make_config(use_rnn=True, rnn_type=rnn_type, rnn_size=SIZE, rnn_window=WINDOW, **settings)
    core = make_core(INPUTS, config)
    for name, parameter in core.named_parameters():
        parameter.data.normal_(0, 0.05 if "distance" in name else 0.4)
    first = torch.rand(12, 5) < 0.2
    first[:, 0] = False
    return core, torch.randn(12, 5, INPUTS, requires_grad=True), first


def literal_min_gru(core, episode):
    h = torch.zeros(SIZE)
    for x in episode:
        projected = core.from_input(x)
        z = projected[:SIZE].sigmoid()
        h = (1 - z) * h + z * projected[SIZE:]
    return core.output(torch.cat((h, episode[-1]))).tanh()


def literal_transformer(core, episode):
    def norm(x):
        return (x - x.mean()) / (x.var(unbiased=False) + 1e-5).sqrt()

    recent = [core.from_input(x) for x in episode[::-1][:WINDOW]]
    keys, values = zip(*(core.key_value(x).chunk(2) for x in recent), strict=True)
    heads = []
    for query, bias in zip(core.query(recent[0]).chunk(4), core.distance_bias.chunk(4), strict=True):
        scores = [(query @ key / len(key) ** 0.5 + 16 * bias[ago]).exp() for ago, key in enumerate(keys)]
        heads.append(sum(score * value for score, value in zip(scores, values, strict=True)) / sum(scores))
    x = norm(recent[0] + core.from_heads(torch.cat(heads)))
    return norm(x + core.output(core.hidden(x).relu()))


def literal_outputs(formula, core, x, first):
    columns = []
    for env in range(x.shape[1]):
        episode, outputs = [], []
        for t in range(len(x)):
            episode = [*([] if first[t, env] else episode), x[t, env]]
            outputs.append(formula(core, episode))
        columns.append(torch.stack(outputs))
    return torch.stack(columns, 1)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize(("name", "formula"), [("mingru", literal_min_gru), ("transformer", literal_transformer)])
def test_a_core_matches_its_formula_with_gradients_across_two_calls(name, formula, layers):
    core, x, first = build(name, rnn_num_layers=layers)
    early, state = core(x[:5], first[:5], torch.zeros(5, core.state_size))
    outputs, expected = torch.cat((early, core(x[5:], first[5:], state)[0])), x
    for layer in core.layers if layers > 1 else [core]:
        expected = literal_outputs(formula, layer, expected, first)
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)
    weights = torch.randn_like(outputs)
    gradients = (torch.autograd.grad(y, [x, *core.parameters()], weights) for y in (outputs, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["gru", "lstm", "mingru", "transformer"])
def test_step_by_step_equals_a_sequence_and_a_reset_forgets_everything(name):
    core, x, first = build(name, rnn_num_layers=2)
    start = state = torch.randn(5, core.state_size)
    steps = []
    for t in range(len(x)):
        output, state = core(x[t : t + 1], first[t : t + 1], state)
        steps.append(output)
    torch.testing.assert_close((torch.cat(steps), state), core(x, first, start), atol=1e-4, rtol=1e-4)
    first[0] = True
    torch.testing.assert_close(core(x, first, start), core(x, first, torch.zeros_like(start)))


@pytest.mark.parametrize("name", ["mingru", "transformer"])
def test_in_bf16_the_outputs_and_state_stay_fp32(name):
    core, x, first = build(name)
    expected = core(x, first, start := torch.zeros(5, core.state_size))
    for each in (core, copy.deepcopy(core).bfloat16()):  # the learner's, and an actor's
        with torch.autocast("cpu", torch.bfloat16):
            results = each(x.bfloat16(), first, start)
        torch.testing.assert_close(results, expected, atol=0.15, rtol=0.05)


class Elman(nn.Module):
    def __init__(self, inputs, size, gain=1.0):
        super().__init__()
        self.layer, self.state_size, self.gain = nn.Linear(inputs + size, size), size, gain

    def forward(self, features, first, state):
        outputs = []
        for x, reset in zip(features, first, strict=True):
            state = (self.gain * self.layer(torch.cat((x, state * ~reset[:, None]), 1))).tanh()
            outputs.append(state)
        return torch.stack(outputs), state


class CapturableElman(Elman):
    capturable = True


@pytest.mark.parametrize(("core", "mode"), [(Elman, "eager"), (CapturableElman, "graph")])
def test_a_users_core_trains_and_is_needed_to_open_the_run(core, mode):
    asyncrl.register_core("Mine", core)
    settings = {"use_rnn": True, "rnn_type": "mine", "rnn_size": 6, "rnn_num_layers": 2, "rnn_kwargs": {"gain": 2}}
    result = asyncrl.run(**QUICK, **settings, env="toy_memory", algo="impala", train_for_steps=300)
    assert result.summary["update_mode"] == mode
    module = asyncrl.load_policy(result.run_dir).module
    assert [x.gain for x in module.modules() if isinstance(x, core)] == [2] * 4
    del asyncrl.core.plugins.REGISTERED["rnn_type"]["mine"]
    with pytest.raises(asyncrl.SettingsError, match=r"--rnn_type=mine has not been registered.*register_core"):
        asyncrl.load_policy(result.run_dir)


def returning(change):
    return type("Wrong", (Elman,), {"forward": lambda self, *inputs: change(*Elman.forward(self, *inputs))})


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda inputs, size: 3, "must be a torch.nn.Module"),
        (nn.Linear, "must set self.state_size"),
        (lambda inputs, size: Elman(inputs + 1, size), "failed in a trial run"),
        (returning(lambda outputs, state: outputs), r"it returned \[2, 3, 64\]\.$"),
        (returning(lambda outputs, state: (outputs.transpose(0, 1), state)), r"it returned \[3, 2, 64\] and"),
        (returning(lambda outputs, state: (outputs, state[None])), r"and \[1, 3, 64\]\.$"),
    ],
)
def test_a_wrong_core_is_refused_while_planning(factory, message):
    asyncrl.register_core("wrong", factory)
    with pytest.raises(asyncrl.SettingsError, match=f"^The core 'wrong' .*{message}"):
        plan_run(use_rnn=True, rnn_type="wrong")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rnn_type": "mingur"}, "choose from .*mingru"),
        ({"rnn_window": 4}, "no use for --rnn_window: the core is gru"),
        ({"rnn_kwargs": {"a": 1}}, "no use for --rnn_kwargs"),
    ],
)
def test_wrong_settings_of_a_core_are_refused(settings, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        plan_run(use_rnn=True, **settings)


def test_a_built_in_name_cannot_be_registered():
    with pytest.raises(asyncrl.SettingsError, match="built in"):
        asyncrl.register_core("LSTM", Elman)


@pytest.mark.full
@pytest.mark.parametrize("algo", ["appo", "r2d2"])
@pytest.mark.parametrize("name", ["mingru", "transformer"])
def test_a_new_core_solves_the_memory_toy_with_default_settings(name, algo):
    settings = {"env": "toy_memory", "algo": algo, "use_rnn": True, "rnn_type": name, "seed": 0, "serial_mode": True}
    result = asyncrl.run(**settings, learner_threads=1, device="cpu", train_for_steps=20_000)
    assert result.summary["update_mode"] == "graph"
    assert asyncrl.evaluate_run(result.run_dir, episodes=50, deterministic=True)["mean"] > 0.9
