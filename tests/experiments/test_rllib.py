"""RLlib's experiment files and Tune's flat configs."""

from pathlib import Path

import pytest

from asyncrl.config.files import read_settings_file
from asyncrl.core.errors import SettingsError
from asyncrl.experiments.sweeps.grid import read_sweep
from asyncrl.experiments.sweeps.planning import SweepResources, check_trials

FLAT = """env: CartPole-v1
framework: torch
gamma: 0.9
lr: 3.0e-04
model:
  fcnet_hiddens:
  - 32
num_workers: 0
prioritized_replay: false
train_batch_size: 64
"""


def sweep(text, **flags):
    Path("grid.yaml").write_text(text)
    return read_sweep(Path("grid.yaml"), flags)


def experiment(run, config, env="CartPole-v1"):
    return sweep(f"test: {{run: {run}, env: {env}, config: {{{config}}}}}")


def resolved(found):
    [trial] = check_trials(found.trials, Path("out").absolute(), SweepResources(Path("out"), 2, 2**40))
    return trial.plan.config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: {run: SAC, env: x}", "SAC is not offered"),
        ("a: {run: PPO}\nb: 1", "b has no `run`"),
        ("a: {env: x, config: {lr: 1}}", "a has no `run`"),
        ("a: {run: PPO, config: {num_workers: many}}", "num_workers: 'many' must be a number"),
        ("a: {run: DQN, config: {epsilon: [1, 0.1]}}", r"epsilon: .* \[step, value\] pairs"),
        ("a: {run: DQN, config: {n_step: [1]}}", "n_step: .* a range"),
        ("a: {run: APPO, config: {use_kl_loss: maybe}}", "use_kl_loss: 'maybe' must be true or false"),
        ("a: {run: APPO, config: {model: 3}}", "model must hold names and values"),
    ],
)
def test_a_bad_file_gets_one_message(text, message):
    with pytest.raises(SettingsError, match=message):
        sweep(text)


def test_an_envs_own_arguments_do_not_make_a_file_rllibs():
    assert sweep("env-kwargs: {config: a, run: b}").trials[0].settings["env_kwargs"] == {"config": "a", "run": "b"}


def test_rllibs_old_form():
    found = sweep(
        "pong-impala:\n  run: IMPALA\n  env: {grid_search: [PongDeterministic-v4, BreakoutNoFrameskip-v4]}\n"
        "  stop: {timesteps_total: 3000000, training_iteration: 5}\n  checkpoint_freq: 3\n  config:\n"
        "    sample_batch_size: 50\n    train_batch_size: 520\n    num_workers: 4\n    num_envs_per_worker: 5\n"
        "    entropy_coeff: -0.01\n    vf_loss_coeff: 0.5\n    grad_clip: null\n"
        "    clip_rewards: True\n    num_gpus: 1\n"
        "    lr: 1\n    lr_schedule: [[0, 0.0005], [20000000, 1e-12]]\n    model: {use_lstm: true, dim: 42}\n"
    )
    assert [trial.settings.pop("env") for trial in found.trials] == ["PongNoFrameskip-v4", "BreakoutNoFrameskip-v4"]
    sizes = {"rollout": 50, "batch_size": 500, "num_workers": 4, "num_envs": 20, "train_for_steps": 3_000_000}
    loss = {"exploration_loss_coeff": 0.01, "value_loss_coeff": 0.25, "max_grad_norm": 0, "gae_lambda": 1}
    network = {"use_rnn": True, "rnn_type": "lstm", "atari_frame_size": 42, "encoder_conv_architecture": "convnet_42"}
    rest = {"algo": "impala", "variant": "pong-impala", "seed": 0, "atari_clip_rewards": True, "optimizer": "adam"}
    assert found.trials[0].settings == sizes | loss | network | rest | {"lr_schedule": ((0, 5e-4), (20_000_000, 1e-12))}
    notes = "\n".join(found.notes)
    assert "old sign" in notes and "left out: checkpoint_freq, stop.training_iteration, num_gpus." in notes
    assert "sample_batch_size: 50 is read as the steps of each env" in notes


SIZES = [
    ("APPO", "num_sgd_iter: 2, minibatch_buffer_size: 4, kl_coeff: 1", {"num_epochs": 2, "use_kl_loss": False}),
    ("APPO", "rollout_fragment_length: 512, train_batch_size: 512, num_sgd_iter: 500", {"max_policy_lag": 5000}),
    (
        "APPO",
        "train_batch_size_per_learner: 320, num_learners: 2, circular_buffer_num_batches: 3, "
        "circular_buffer_iterations_per_batch: 5, target_network_update_freq: 2",
        {"batch_size": 640, "circular_buffer_size": 3, "num_epochs": 5, "target_update_every": 30},
    ),
    ("IMPALA", "rollout_fragment_length: auto, train_batch_size: 500, vtrace: false", {"batch_size": 500}),
    ("PPO", "train_batch_size: 4000, sgd_minibatch_size: 128, lambda: 0.9", {"rollout": 2000, "batch_size": 128}),
    ("PPO", "train_batch_size_per_learner: 400, minibatch_size: 100", {"rollout": 200, "batch_size": 100}),
    ("A2C", "num_workers: 0, num_envs_per_worker: 4, sample_batch_size: 20", {"num_envs": 4, "batch_size": 80}),
    ("A3C", "num_workers: 3, lr: 1e-4, train_batch_size: 9", {"num_workers": 3, "learning_rate": 1e-4}),
    ("DQN", "rollout_fragment_length: 4, train_batch_size: 32", {"replay_ratio": 8}),
    (
        "DQN",
        "num_workers: 0, rollout_fragment_length: 4, train_batch_size: 32, target_network_update_freq: 8000, "
        "num_atoms: 1, replay_buffer_config: {type: MultiAgentPrioritizedReplayBuffer, capacity: 50000}",
        {"replay_ratio": 8, "target_update_every": 2000, "prioritized": True, "replay_capacity": 50_000},
    ),
    ("APEX", "train_batch_size: 512, target_network_update_freq: 51200, num_atoms: 51", {"target_update_every": 100}),
    (
        "R2D2",
        "burn_in: 20, train_batch_size: 1280, zero_init_states: true, model: {use_lstm: true, max_seq_len: 20}",
        {"sequence_length": 20, "stored_state": False, "epsilon_ladder": False},
    ),
]
OPTIMIZERS = [
    ("APPO", "lr: 1e-4", {"learning_rate": 1e-4, "lr_schedule": "constant", "optimizer": "adam"}),
    ("A2C", "lr: [[0, 1e-3], [1000, 1e-4]]", {"lr_schedule": ((0, 1e-3), (1000, 1e-4)), "optimizer": "adam"}),
    (
        "IMPALA",
        "train_batch_size: 100, grad_clip: 40, opt_type: rmsprop, epsilon: 0.5",
        {"max_grad_norm": 0.4, "rmsprop_eps": 0.5 / 100**2, "optimizer": "rmsprop"},
    ),
    ("IMPALA", "grad_clip: 40, opt_type: rmsprop", {"max_grad_norm": 40 / 500, "rmsprop_eps": 0.1 / 500**2}),
    ("IMPALA", "opt_type: rmsprop, epsilon: 0.5, framework: torch", {"rmsprop_eps": 0.25 / 500**2}),
    ("IMPALA", "train_batch_size_per_learner: 128, grad_clip: 40", {"max_grad_norm": 40}),
    ("APPO", "train_batch_size: 128, grad_clip: 40", {"max_grad_norm": 40}),
    ("A2C", "num_workers: 2, rollout_fragment_length: 10, grad_clip: 40", {"max_grad_norm": 2}),
    ("A3C", "num_envs_per_worker: 4, rollout_fragment_length: 10, grad_clip: 40", {"max_grad_norm": 10}),
]
LOSSES = [
    ("APPO", "model: {fcnet_activation: linear}", {"nonlinearity": "elu"}),
    ("APPO", "lr: 0.001", {"use_kl_loss": False}),
    ("APPO", "lambda: 0.9", {"gae_lambda": 1}),
    ("APPO", "lambda: 0.9, vtrace: false", {"gae_lambda": 0.9}),
    ("APPO", "entropy_coeff: [[0, 0.02], [1000, 0]]", {"exploration_loss_coeff": 0.02}),
    ("PPO", "kl_coeff: 0", {"use_kl_loss": False}),
    (
        "PPO",
        "kl_coeff: 0.5, train_batch_size: 400, sgd_minibatch_size: 100, num_sgd_iter: 3",
        {"use_kl_loss": True, "kl_loss_coeff": 0.5, "kl_target": 0.01, "target_update_every": 12},
    ),
]
Q_LEARNING = [
    ("APEX", "exploration_final_eps: 0.01", {"epsilon_ladder": True}),
    (
        "DQN",
        "epsilon: [[0, 0.9], [5000, 0.03]]",
        {"epsilon_start": 0.9, "epsilon_final": 0.03, "epsilon_decay_steps": 5000},
    ),
    ("DQN", "epsilon: 0.2", {"epsilon_start": 0.2, "epsilon_final": 0.2}),
    ("DQN", "schedule_max_timesteps: 300000, exploration_fraction: .2", {"epsilon_decay_steps": 60_000}),
    (
        "DQN",
        "replay_buffer_config: {type: PrioritizedEpisodeReplayBuffer, alpha: 0.7, beta: 0.5}",
        {"priority_alpha": 0.7, "priority_beta": 0.5, "priority_beta_final": None},
    ),
    ("DQN", "dueling: false, n_step: [2, 4]", {"dueling": False, "double_q": True, "prioritized": True, "n_step": 3}),
    ("DQN", "num_atoms: 11, v_max: 50", {"v_min": -10, "v_max": 50, "value_rescaling": False}),
]


@pytest.mark.parametrize(("run", "config", "expected"), SIZES + OPTIMIZERS + LOSSES + Q_LEARNING)
def test_a_trial_gets_the_settings_that_mean_the_same(run, config, expected):
    translated = resolved(experiment(run, config))
    assert {name: getattr(translated, name) for name in expected} == expected
    assert translated.algo == run.lower()


@pytest.mark.parametrize(
    ("run", "config", "key", "setting"),
    [
        ("IMPALA", "epsilon: 0.1", "epsilon", "rmsprop_eps"),
        ("IMPALA", "lr: 1, lr_schedule: [[0, 1], [9, 0]]", "lr", "learning_rate"),
        ("APPO", "kl_target: 0.1", "kl_target", "kl_target"),
        ("PPO", "model: {lstm_cell_size: 8}", "model.lstm_cell_size", "rnn_size"),
        ("DQN", "num_atoms: 1, v_min: -5", "v_min", "v_min"),
        ("DQN", "sigma0: 0.1", "sigma0", "noisy_sigma"),
        (
            "DQN",
            "prioritized_replay: false, prioritized_replay_alpha: 0.5",
            "prioritized_replay_alpha",
            "priority_alpha",
        ),
        ("APEX", "exploration_final_eps: 0.1", "exploration_final_eps", "epsilon_final"),
    ],
)
def test_a_key_of_a_feature_that_is_off_is_named_and_not_passed_on(run, config, key, setting):
    found = experiment(run, config)
    assert setting not in found.trials[0].settings
    assert f"no effect beside the file's other settings: {key}." in "\n".join(found.notes)


@pytest.mark.parametrize(
    ("run", "config", "note"),
    [
        ("IMPALA", "grad_clip: 40", "500 times larger. Using max_grad_norm=0.08"),
        ("APPO", "entropy_coeff_schedule: [[0, 0.02], [9, 0]]", "stays at 0.02"),
        ("DQN", "epsilon: [[0, 1], [10, 0.5], [90, 0.1]]", "one straight line"),
        ("DQN", "n_step: [2, 4]", "Using 3"),
        ("DQN", "final_prioritized_replay_beta: 1", "at the run's limit"),
    ],
)
def test_a_difference_is_printed(run, config, note):
    assert note in "\n".join(experiment(run, config).notes)


def test_pong_without_sticky_actions_gets_noop_starts_and_keeps_its_activation():
    kwargs = "env_config: {frameskip: 1, full_action_space: false, repeat_action_probability: 0.0}"
    translated = resolved(experiment("APPO", f"{kwargs}, model: {{fcnet_activation: tanh}}", "ALE/Pong-v5"))
    assert (translated.atari_sticky_actions, translated.atari_noop_max, translated.nonlinearity) == (0, 30, "relu")


def test_retired_ids_and_class_paths_become_ours():
    found = sweep("a: {run: PPO, env: {grid_search: [HalfCheetah-v2, Pendulum-v0, CartPole-v1, my.envs.Maze]}}")
    expected = ["HalfCheetah-v5", "Pendulum-v1", "CartPole-v1", "my.envs:Maze"]
    assert [trial.settings["env"] for trial in found.trials] == expected


def test_tunes_flat_config_asks_only_for_the_algorithm():
    with pytest.raises(
        SettingsError, match=r"^In grid.yaml: this is the config of one RLlib trial.* Add --algo .*2\.$"
    ):
        sweep(FLAT)
    translated = resolved(sweep(FLAT, algo="dqn"))
    expected = {
        "gamma": 0.9,
        "learning_rate": 3e-4,
        "encoder_mlp_layers": (32,),
        "prioritized": False,
        "batch_size": 64,
    }
    assert {name: getattr(translated, name) for name in expected} == expected


@pytest.mark.parametrize("text", ["env: CartPole-v1\nrollout: 8\ngrad_clip: 1", "env: CartPole-v1\nlr: 1"])
def test_one_of_rllibs_names_in_a_file_of_ours_is_refused(text):
    with pytest.raises(SettingsError, match=r"--(grad_clip|lr)\b"):
        sweep(text, algo="ppo")


@pytest.mark.parametrize(("text", "fix"), [(FLAT, "config.yaml --algo ALGO`"), ("a: {run: PPO}", "config.yaml`")])
def test_train_names_the_command_that_runs_an_rllib_file(text, fix):
    Path("config.yaml").write_text(text)
    with pytest.raises(SettingsError, match=f"Run `asyncrl sweep {fix}"):
        read_settings_file(Path("config.yaml"))
