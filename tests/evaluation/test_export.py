"""ONNX Runtime against load_policy, over whole episodes."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import QUICK, USER_ENVS, in_process
from torch import nn

import asyncrl
from asyncrl.core.spaces import Spaces

MEMORY = {"use_rnn": True, "use_prev_action_reward": True, "reward_scale": 0.5, "action_init_gain": 1}
FULL = pytest.mark.full
CASES = [
    (f"{USER_ENVS}:Nested", MEMORY | {"rnn_type": "lstm"}),
    (f"{USER_ENVS}:Masked", {"algo": "rainbow", "replay_ratio": 1}),
    ("Pendulum-v1", {"algo": "sac", "replay_ratio": 1, "action_init_gain": 1}),
    pytest.param(f"{USER_ENVS}:Masked", {"algo": "ppo", "action_init_gain": 1}, marks=FULL),
    pytest.param("Pendulum-v1", {"use_prev_action_reward": True, "action_init_gain": 3}, marks=FULL),
    pytest.param("toy_multi_head", {"algo": "iqn", "replay_ratio": 1}, marks=FULL),
    pytest.param("toy_memory", MEMORY | {"rnn_type": "mingru", "rnn_num_layers": 2}, marks=FULL),
    pytest.param("CartPole-v1", MEMORY | {"rnn_type": "transformer", "rnn_window": 4}, marks=FULL),
    pytest.param("toy_image", {"algo": "pqn"}, marks=FULL),
    pytest.param(
        "toy_image", {"algo": "btr", "replay_ratio": 1, "encoder_conv_architecture": "resnet_btr"}, marks=FULL
    ),
    pytest.param("doom_battle", {"action_init_gain": 1, "num_envs": 1}, marks=FULL),
    pytest.param("atari_pong", {"algo": "r2d2", "atari_max_frames": 400, "replay_capacity": 5000}, marks=FULL),
    pytest.param("atari_pong", {"algo": "impala", "preset": "reference", "atari_max_frames": 400}, marks=FULL),
]


def named(stem, leaves, value):
    return {".".join([stem, *map(str, x.path)]): np.asarray(x.pick(value), x.dtype)[None] for x in leaves}


@pytest.mark.parametrize(
    ("env_name", "settings"), CASES, ids=lambda x: x.rpartition(":")[2] if isinstance(x, str) else x.get("algo")
)
def test_the_graph_plays_as_the_policy_does(env_name, settings):
    quick = {name: value for name, value in QUICK.items() if name != "batch_size" or settings.get("algo") != "r2d2"}
    run = asyncrl.run(**quick | settings, env=env_name, train_for_steps=200).run_dir
    assert in_process("export", run, "--out", "deep/policy.onnx") == 0
    session, policy = onnxruntime.InferenceSession("deep/policy.onnx"), asyncrl.load_policy(run)
    shapes, outputs = {x.name: x.shape for x in session.get_inputs()}, [x.name for x in session.get_outputs()]
    spaces = Spaces(policy.observation_space, policy.action_space)
    assert b"site-packages" not in Path("deep/policy.onnx").read_bytes()
    with asyncrl.make_env(run if env_name.startswith("atari") else env_name) as env:
        for seed in range(2):
            (obs, info), reward, state, done = env.reset(seed=seed), 0.0, None, False
            carried = np.zeros((1, shapes["state"][1]), np.float32) if "state" in shapes else None
            while not done:
                mask = spaces.find_mask(obs, info)
                offered = named("obs", spaces.obs_leaves, obs) | {"state": carried, "reward": np.float32([reward])}
                offered["action_mask"] = None if mask is None else spaces.read_mask(mask)[None]
                batch_size = 1 + seed  # any batch size will do
                results = session.run(None, {name: offered[name].repeat(batch_size, 0) for name in shapes})
                got = {name: x[-1:] for name, x in zip(outputs, results, strict=True)}
                assert got["value"][0] == pytest.approx(policy.value(obs, state, reward, mask), abs=1e-3, rel=1e-3)
                action, state = policy.act(obs, state, True, reward, mask)
                for name, expected in named("action", spaces.action_leaves, action).items():
                    np.testing.assert_allclose(got[name], expected, atol=1e-4)
                obs, reward, terminated, truncated, info = env.step(action)
                carried, done = got.get("next_state"), terminated or truncated


@FULL
def test_an_encoder_that_needs_a_fixed_batch_is_exported_with_batch_size_1(capsys):
    class Counting(nn.Module):
        def forward(self, obs):
            return obs.reshape(len(obs), 4)

    asyncrl.register_encoder("counting", lambda space: Counting())
    run = asyncrl.run(**QUICK, env="toy_discrete", encoder="counting", train_for_steps=64).run_dir
    assert in_process("export", run) == 0
    assert "obs  float32 [1, 4]" in capsys.readouterr().out


def test_a_wrong_target_or_run_is_refused(capsys):
    assert [in_process("export", "run", "--out", "policy.pt"), in_process("export", "run")] == [2, 2]
    stderr = capsys.readouterr().err
    assert "must end in .onnx" in stderr and "There is no run" in stderr and not list(Path().iterdir())
