"""SAC learns each toy skill, and its runs work like any other."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from helpers import load, plan_run

import asyncrl
from asyncrl.core.errors import SettingsError
from asyncrl.envs.toys import ContinuousToy, MemoryToy

SMALL = {"algo": "sac", "seed": 0, "device": "cpu", "serial_mode": True, "learner_threads": 1, "learning_rate": 3e-3}
SMALL |= {"actor_layers": [32, 32], "q_head_layers": [32, 32], "batch_size": 64, "replay_ratio": 16, "gamma": 0.5}
TOY = {"env": "toy_continuous", "train_for_steps": 5000}


class Picture(ContinuousToy):
    """The number is a picture's brightness."""

    observation_space = Box(0, 255, (16, 16, 3), np.uint8)

    def observe(self):
        return np.full((16, 16, 3), 50 * self.cue[0], np.uint8)


class Memory(MemoryToy):
    """The cue is named by the nearest whole number."""

    action_space = Box(-0.49, 3.49, (1,))

    def reward_for(self, action):
        return self.length * (1 - abs(action[0] - self.cue) / 2) * (self.t == self.length - 1)


class Tiny(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.wrappers.TransformReward(ContinuousToy(), lambda reward: 1e-4 * reward))


class Stay(gymnasium.Env):
    """Stay for 1 a step until a hidden limit of 3, or leave with 4. Staying is right only if limits bootstrap."""

    observation_space = action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        leaves = bool(action[0] > 0)
        return np.ones(1, np.float32), 4.0 if leaves else 1.0, leaves, not leaves and self.t == 3, {}


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        ({}, 1),
        ({"preset": "reference", "replay_start": 500, "num_envs": 4, "rollout": 8, "train_for_steps": 10_000}, 1),
        ({"serial_mode": False, "num_workers": 2}, 1),
        ({"env": Tiny}, 1e-4),
        pytest.param({"serial_mode": False, "inference": "central"}, 1, marks=pytest.mark.full),
        ({"env": Picture, "learning_rate": 1e-3, "encoder_conv_mlp_layers": [16]}, 1),
        ({"env": Memory, "use_rnn": True, "rnn_size": 16, "gamma": 0.9, "train_for_steps": 8000}, 1),
    ],
    ids=["default", "reference", "processes", "tiny rewards", "central", "pictures", "memory"],
)
def test_it_learns_the_toy_and_the_saved_policy_keeps_the_skill(settings, best):
    settings = SMALL | TOY | settings
    result = asyncrl.run(**settings)
    assert result.summary["update_mode"] == "graph"
    scores = asyncrl.evaluate_run(result.run_dir, env=settings["env"], episodes=50, deterministic=True)
    assert scores["mean"] > 0.9 * best


def test_a_time_limit_bootstraps_and_the_value_is_in_the_rewards_units():
    """A return of several steps would follow the older policies in the replay, which leave."""
    settings = SMALL | {"gamma": 0.9, "tau": 0.1, "initial_alpha": 1e-4, "n_step": 1}
    result = asyncrl.run(**settings, env=Stay, train_for_steps=8000)
    policy = asyncrl.load_policy(result.run_dir)
    assert policy.act(np.ones(1), deterministic=True)[0] < 0
    assert policy.value(np.ones(1)) == pytest.approx(10, abs=1)


def test_the_entropy_settles_at_its_target():
    settings = SMALL | TOY | {"train_for_steps": 10_000}  # alpha has to fall a long way from 1
    result = asyncrl.run(**settings, target_entropy_per_action=-1.5, lr_schedule="constant")
    assert result.summary["entropy"] == pytest.approx(-1.5, abs=0.3)


def test_a_resume_keeps_the_replay_the_target_critics_and_the_chosen_ratio(capsys):
    settings = {name: value for name, value in SMALL.items() if name != "replay_ratio"}
    asyncrl.run(**settings, env="toy_continuous", train_for_steps=300, experiment="run", tau=1e-6, replay_start=30)
    before = load("train_dir/run")
    after = load(asyncrl.run(experiment="run", train_for_steps=10**6, stop_at_score=-1).run_dir)
    assert f"Restored the replay, with {before['progress']['steps']:,} steps" in capsys.readouterr().out
    assert after["learner"]["updates"] > before["learner"]["updates"]
    assert after["config"]["replay_ratio"] == before["config"]["replay_ratio"] == 64
    torch.testing.assert_close(after["learner"]["target"], before["learner"]["target"], rtol=0, atol=1e-3)
    with pytest.raises(SettingsError, match=r"--actor_layers=\(8,\) does not fit the checkpoint"):
        asyncrl.run(experiment="run", train_for_seconds=100, actor_layers=[8])


def test_it_teaches_appo_and_starts_another_run():
    teacher = asyncrl.run(**SMALL | TOY).run_dir
    no_reward = {"env": "toy_continuous", "reward_scale": 0, "serial_mode": True, "seed": 0, "train_for_steps": 3000}
    pupil = asyncrl.run(teacher=teacher, teacher_steps=10**6, **no_reward)
    assert asyncrl.evaluate_run(pupil.run_dir, episodes=50, deterministic=True)["mean"] > 0.8
    untrained = {"algo": "sac", "serial_mode": True, "train_for_steps": 20, "learning_rate": 0}
    second = asyncrl.run(env="toy_continuous", init_from=teacher, **untrained)
    assert asyncrl.evaluate_run(second.run_dir, episodes=50, deterministic=True)["mean"] > 0.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distributional": "iqn"}, "no quantiles"),
        ({"distributional": None, "num_atoms": 5}, "no atoms"),
        ({"exploration_loss_coeff": 0.1}, "--target_entropy_per_action"),
        ({"target_update_every": 5}, "--tau"),
        ({"epsilon_final": 0.2}, "only Q learners have that"),
    ],
    ids=str,
)
def test_settings_that_it_would_not_read_are_refused(settings, message):
    with pytest.raises(SettingsError, match=message):
        plan_run(algo="sac", env="Pendulum-v1", **settings)


@pytest.mark.full
def test_the_defaults_swing_the_pendulum_up_in_10_000_steps():
    result = asyncrl.run(algo="sac", env="Pendulum-v1", seed=0, train_for_steps=10_000)
    assert asyncrl.evaluate_run(result.run_dir, episodes=100)["mean"] > -200
