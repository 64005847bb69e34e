"""`--preset reference` against the values of its sources, and `--preset benchmark` against its fixed work."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import make_config

from asyncrl.core.spaces import Spaces
from asyncrl.learners.base import make_algorithm
from asyncrl.runner.plan import make_plan

DQN_ZOO = {"batch_size": 32, "replay_ratio": 8, "replay_capacity": 1_000_000, "epsilon_decay_steps": 1_000_000}
DQN = DQN_ZOO | {"learning_rate": 2.5e-4, "optimizer": "centered_rmsprop", "replay_start": 50_000, "max_grad_norm": 0}
CHAINERRL = {"rollout": 5, "learning_rate": 7e-4, "max_grad_norm": 40, "train_for_steps": 80_000_000, "gae_lambda": 1}
SOURCES = [
    ("appo", "doom", {"batch_size": 2048, "learning_rate": 1e-4, "ppo_clip_value": 0.2, "gae_lambda": 0.95}),
    ("appo", "discrete", {"rollout": 50, "batch_size": 500, "ppo_clip_ratio": 0.4, "target_update_every": 1}),
    ("appo", "atari", {"batch_size": 750, "ppo_clip_ratio": 0.3, "max_grad_norm": 10, "target_update_every": 8}),
    ("appo", "continuous", {"use_kl_loss": True, "kl_target": 0.04, "gae_lambda": 1, "target_update_every": 512}),
    ("impala", "atari", {"batch_size": 640, "learning_rate": 2e-4, "adam_beta1": 0, "action_init_gain": 1}),
    ("ppo", "atari", {"num_envs": 8, "rollout": 128, "num_epochs": 4, "value_loss_coeff": 1, "rnn_size": 512}),
    ("ppo", "continuous", {"rollout": 2048, "batch_size": 64, "gamma": 0.995, "gae_lambda": 0.97}),
    ("a2c", "atari", CHAINERRL | {"rmsprop_eps": 1e-5, "lr_schedule": "constant", "value_loss_coeff": 0.5}),
    ("a3c", "atari", CHAINERRL | {"rmsprop_eps": 0.1, "lr_schedule": "linear_decay", "num_workers": 16}),
    ("dqn", "atari", DQN | {"target_update_every": 2500, "epsilon_final": 0.1, "eval_epsilon": 0.05}),
    ("double_dqn", "atari", DQN | {"target_update_every": 7500, "epsilon_final": 0.01, "eval_epsilon": 0.01}),
    ("c51", "atari", DQN_ZOO | {"adam_eps": 0.01 / 32, "max_grad_norm": 10, "v_max": 10, "value_rescaling": False}),
    ("iqn", "atari", DQN_ZOO | {"learning_rate": 5e-5, "replay_start": 20_000, "num_quantiles": 64}),
    ("rainbow", "atari", {"learning_rate": 6.25e-5, "target_update_every": 2000, "noisy_sigma": 0.1, "n_step": 3}),
    ("drqn", "atari", {"sequence_length": 10, "batch_size": 320, "replay_ratio": 80, "adam_eps": 1e-4}),
    ("r2d2", "atari", {"sequence_length": 80, "burn_in": 40, "gamma": 0.997, "n_step": 5, "rnn_size": 512}),
    ("pqn", "atari", {"num_envs": 128, "rollout": 32, "gae_lambda": 0.65, "eval_epsilon": 0}),
    ("pqn", "discrete", {"num_envs": 32, "rollout": 64, "batch_size": 128, "gae_lambda": 0.95, "reward_scale": 0.1}),
]


def picked(config, names):
    return {name: getattr(config, name) for name in names}


@pytest.mark.parametrize(
    ("algo", "family", "expected"), SOURCES, ids=[f"{algo}-{family}" for algo, family, _ in SOURCES]
)
def test_reference_has_the_values_of_its_source(algo, family, expected):
    assert picked(make_config(family, algo=algo, preset="reference"), expected) == expected


@pytest.mark.parametrize(("preset", "episodic_life", "actions"), [("reference", False, 18), ("benchmark", True, 6)])
def test_r2d2_plays_whole_games_with_all_actions_as_published(preset, episodic_life, actions):
    small = {"num_envs": 2, "batch_size": 160, "replay_capacity": 2000, "replay_start": 500, "device": "cpu"}
    plan = make_plan({"env": "atari_pong", "algo": "r2d2", "preset": preset, **small}, None)
    assert (plan.env_spec.protocol.episodic_life, plan.env_spec.protocol.clip_rewards) == (episodic_life, False)
    with plan.env_spec.make() as env:
        assert env.action_space.n == actions


@pytest.mark.parametrize("algo", ["a2c", "a3c"])
def test_a3cs_network_has_16_and_32_filters_and_256_units(algo):
    spaces = Spaces(Box(0, 255, (4, 84, 84), np.uint8), Discrete(6))
    model = make_algorithm(make_config("atari", algo=algo, preset="reference"), spaces).empty_model()
    layers = [(4 * 8 * 8, 16), (16 * 4 * 4, 32), (2592, 256), (256, 6), (256, 1)]
    assert sum(p.numel() for p in model.parameters()) == sum((inputs + 1) * outputs for inputs, outputs in layers)


@pytest.mark.parametrize("use_rnn", [False, True])
def test_impalas_lstm_reads_the_previous_action_and_reward(use_rnn):
    assert make_config("atari", algo="impala", preset="reference", use_rnn=use_rnn).use_prev_action_reward == use_rnn


@pytest.mark.parametrize("family", ["doom", "atari", "pixels", "continuous", "discrete"])
def test_sample_factorys_flags_keep_their_meaning(family):
    config = make_config(family, preset="reference", kl_loss_coeff=0.1, with_vtrace=True, learning_rate=3e-3)
    expected = {"use_kl_loss": True, "kl_target": 0, "gae_lambda": 1, "lr_schedule": "constant"}
    assert picked(config, expected) == expected


def test_impacts_kl_weight_adapts_when_asked_to():
    assert make_config("continuous", preset="reference", kl_loss_coeff=0.5, kl_target=0.02).kl_target == 0.02


def test_benchmark_takes_none_of_the_values_that_are_references_alone():
    expected = {"num_envs": 8, "rollout": 32, "num_epochs": 2, "reward_scale": 1, "eval_epsilon": 0.001}
    assert picked(make_config("discrete", algo="pqn", preset="benchmark"), expected) == expected
    assert make_config("atari", algo="a3c", preset="benchmark").encoder_conv_architecture == "convnet_atari"
