"""No setting is silently ignored or overridden."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import QUICK, ROOT, plan_run, read_json

import asyncrl
from asyncrl.algorithms.common.actor_critic import ActorCriticSettings
from asyncrl.algorithms.common.q_learning import QLearningSettings, QNetworkSettings
from asyncrl.algorithms.common.replay import ReplaySettings, TargetSettings
from asyncrl.algorithms.registry import ALGORITHMS
from asyncrl.algorithms.sac import SacSettings
from asyncrl.config.fields import settings_of
from asyncrl.config.settings import Config, LearningSettings, ModelSettings, chosen
from asyncrl.core import log
from asyncrl.core.errors import SettingsError
from asyncrl.experiments.bench.timing import endless_plan
from asyncrl.experiments.sweeps.grid import read_sweep
from asyncrl.experiments.sweeps.planning import SweepResources, check_trials
from asyncrl.runs.folder import RunFolder

RELEASED = sorted(ROOT.glob("tests/released/v1_*"))
RUN = Path("train_dir/run")


def notes_of(plan):
    return "\n".join(plan.notes)


def record_of(**settings):
    plan = plan_run(**settings)
    Path("config.json").write_text(json.dumps(plan.record(RunFolder(RUN))))
    return plan


@pytest.mark.parametrize(
    ("others", "unread", "fix"),
    [
        ({}, {"rnn_type": "lstm"}, "Add --use_rnn"),
        ({}, {"eval_episodes": 5}, "Add --eval_every_steps"),
        ({"lr_schedule": [[0, 1e-3], [1000, 0]]}, {"learning_rate": 0.01}, "--lr_schedule constant"),
        ({"algo": "impala"}, {"ppo_clip_ratio": 0.1}, "Use --algo appo or ppo"),
        ({"algo": "dqn"}, {"v_max": 50}, "Use --algo c51"),
        ({}, {"encoder_conv_architecture": "convnet_atari"}, "Set --encoder_mlp_layers"),
        ({"env": "atari_pong"}, {"encoder_mlp_layers": [8]}, "Set --encoder_conv_mlp_layers"),
        ({"env": "toy_image"}, {"motion_gain": 3}, "no frames stacked"),
        ({}, {"stretch_pixels": True}, "no uint8 image"),
        ({}, {"normalize_rewards": True}, "--normalize_returns"),
        ({}, {"initial_stddev": 0.1}, "no Box actions"),
        ({}, {"rmsprop_eps": 0.1}, "Add --optimizer rmsprop"),
        ({}, {"atari_frame_stack": 2}, "the built-in Atari envs"),
        ({"algo": "apex"}, {"epsilon_decay_steps": 7}, "Add --epsilon_ladder=False"),
        ({"algo": "dqn"}, {"priority_alpha": 0.1}, "Add --prioritized"),
        ({"algo": "dqn"}, {"gae_lambda": 0.1}, "Set --n_step"),
        ({"eval_every_steps": 9, "eval_frames": 9}, {"eval_episodes": 5}, "one of the two"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_read_is_refused_with_the_fix(others, unread, fix):
    with pytest.raises(SettingsError, match=f"^This run has no use for --{next(iter(unread))}: .*{fix}"):
        plan_run(**others, **unread)


@pytest.mark.parametrize(
    ("others", "unread"),
    [
        ({"algo": "impala"}, {"ppo_clip_ratio": 0.2}),
        ({"use_rnn": False}, {"rnn_size": 32}),
        ({"with_pbt": False}, {"pbt_period_env_steps": 1000}),
        ({"algo": "dqn"}, {"normalize_returns": False}),
        ({}, {"policy_workers_per_policy": 2}),
        ({}, {"wandb_user": "me"}),
    ],
    ids=str,
)
def test_a_harmless_unused_setting_gets_a_warning(others, unread):
    assert f"Warning: This run has no use for --{next(iter(unread))}:" in notes_of(plan_run(**others, **unread))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rnn": True, "rnn_type": "lstm"},
        {"match_rnn_parameters": True, "rnn_size": 16},
        {"use_prev_action_reward": True, "normalize_rewards": True},
        {"algo": "impala", "kl_target": 0.1, "target_update_every": 3},
        {"kl_loss_coeff": 0},
    ],
    ids=str,
)
def test_a_used_setting_takes_effect_without_a_warning(settings):
    plan = plan_run(**settings)
    assert settings.items() <= chosen(plan.config).items() and "no use" not in notes_of(plan)


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "appo", "use_rnn": True, "env": "Pendulum-v1", "kl_target": 0.1},
        {"algo": "impala", "env": "toy_image", "use_kl_loss": True},
        {"algo": "ppo", "use_kl_loss": True},
        {"algo": "sac", "env": "Pendulum-v1", "replay_start": 0, "replay_ratio": 1},
        {"algo": "pqn"},
        {"algo": "rainbow", "replay_start": 0},
        {"algo": "r2d2", "replay_start": 0},
        {"algo": "dpp", "replay_start": 0},
        {"algo": "munchausen", "replay_start": 0},
    ],
    ids=lambda settings: settings["algo"],
)
def test_every_setting_declared_as_used_is_read_by_the_network_or_the_learner(settings, monkeypatch):
    settings = QUICK | {"env": "toy_discrete", "train_for_steps": 192} | settings
    unread, seen = plan_run(**settings).review.unused, set()

    def spy(self, name):
        if re.search(
            r"asyncrl\.(algorithms|learners|models|workers|runner\.wiring)", sys._getframe(1).f_globals["__name__"]
        ):
            seen.add(name)
        return object.__getattribute__(self, name)

    monkeypatch.setattr(Config, "__getattribute__", spy)
    assert asyncrl.run(**settings).summary["updates"]
    groups = ModelSettings, LearningSettings, ActorCriticSettings, QNetworkSettings, QLearningSettings, TargetSettings
    extra = ALGORITHMS[settings["algo"]].own_settings
    names = {name for group in (*groups, ReplaySettings, SacSettings, extra) if group for name in settings_of(group)}
    # Only an evaluation reads the first. The plan reads the second, and gives it to the spaces.
    assert names - unread.keys() - seen <= {"eval_epsilon", "center_one_sided_actions"}


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"batch_size": 500}, "Using rollout=25, not the default 32, to fit --batch_size=500."),
        ({"rollout": 50, "num_envs": 32}, "Using batch_size=500, not the default 512, to fit --rollout=50."),
        ({"algo": "r2d2", "sequence_length": 9}, "Using rollout=5, not the default 8, to fit --sequence_length=9."),
        ({"algo": "a2c", "num_envs": 3, "batch_size": 16}, "Using batch_size=48, not 16: an update of a2c"),
        (
            {"env": "ALE/Pong-v5", "atari_full_action_space": True, "env_kwargs": {"full_action_space": False}},
            "Using atari_full_action_space=False, not True: --env_kwargs sets it too.",
        ),
    ],
    ids=str,
)
def test_an_overridden_setting_is_printed(settings, note):
    assert note in notes_of(plan_run(**settings))


@pytest.mark.parametrize("run", RELEASED, ids=lambda run: run.name)
def test_a_released_config_repeats_its_run_and_warns_only_of_what_its_user_chose(run):
    record = read_json(run / "config.json")
    plan = plan_run(run / "config.json", env=record["env"])
    groups = (ModelSettings, QNetworkSettings, ActorCriticSettings)
    same = {name for group in groups for name in settings_of(group)} - plan.review.unused.keys()
    now = json.loads(json.dumps(chosen(plan.config)))
    added_since = json.loads(json.dumps({name: settings_of(Config)[name].default for name in same - record.keys()}))
    assert {name: now[name] for name in same} == {name: (record | added_since)[name] for name in same}
    assert not [name for name in record["auto"] if f"no use for --{name}" in notes_of(plan)]


@pytest.mark.parametrize(
    ("first", "flags", "expected"),
    [
        ({}, {"algo": "a2c"}, {"num_epochs": 1, "circular_buffer_size": 1}),
        ({"algo": "dqn", "n_step": 3}, {"algo": "ppo"}, {"n_step": 1}),
        ({"env": "atari_pong"}, {"env": "CartPole-v1"}, {"atari_frame_stack": None}),
        ({"use_rnn": True, "rnn_type": "lstm"}, {"use_rnn": False}, {"use_rnn": False}),
        ({"lr_schedule": [[0, 1e-3], [1000, 0]]}, {"learning_rate": 0.01}, {"lr_schedule": "linear_decay"}),
    ],
    ids=str,
)
def test_a_runs_config_works_with_changed_flags(first, flags, expected):
    record_of(**first)
    assert expected.items() <= chosen(plan_run("config.json", **flags).config).items()


def test_a_flag_beside_a_runs_config_is_still_checked_and_an_edit_of_it_is_warned_of():
    config = record_of().config
    assert plan_run(config).config == config
    with pytest.raises(SettingsError, match="no use for --rnn_type"):
        plan_run("config.json", rnn_type="lstm")
    Path("config.json").write_text(json.dumps(read_json("config.json") | {"rnn_type": "lstm"}))
    assert "no use for --rnn_type" in notes_of(plan_run("config.json"))


def test_a_run_that_was_started_with_an_unread_setting_resumes_with_the_same_command(capsys):
    shutil.copytree(ROOT / "tests/released/v1_appo_gru", RUN)
    (RUN / "config.json").write_text(json.dumps(read_json(RUN / "config.json") | {"eval_episodes": 5}))
    assert asyncrl.run(experiment="run", eval_episodes=5, train_for_steps=512).summary["steps"] >= 512
    assert "Warning: This run has no use for --eval_episodes" in capsys.readouterr().out
    with pytest.raises(SettingsError, match="no use for --eval_episodes"):
        asyncrl.run(experiment="run", eval_episodes=6, train_for_steps=1024)


@pytest.mark.parametrize("change", [{"algo": "a2c"}, {"algo": "dqn"}, {"algo": "ppo"}, {"preset": "data_efficient"}])
def test_a_resume_with_another_algorithm_or_preset_names_only_that(change):
    shutil.copytree(ROOT / "tests/released/v1_appo_gru", RUN)
    [(name, value)] = change.items()
    with pytest.raises(SettingsError, match=f"^--{name}={value} does not fit this experiment, which was started with"):
        asyncrl.run(experiment="run", train_for_steps=10_000, **change)


def test_bench_takes_the_flags_of_a_run_that_evaluates():
    endless_plan({"env": "toy_discrete", "algo": "apex", "eval_every_steps": 100, "eval_episodes": 3})


def check_sweep(text):
    Path("grid.yaml").write_text(text)
    with log.captured() as notes:
        trials = read_sweep(Path("grid.yaml"), {}).trials
        checked = check_trials(trials, Path("out").absolute(), SweepResources(Path("out"), 2, 2**40))
    return checked, "\n".join(notes)


def test_each_trial_of_a_sweep_gets_the_settings_that_it_reads():
    text = "env: toy_discrete\nalgo: {grid_search: [ppo, a2c, dqn]}\nnum_epochs: 3\nn_step: 2"
    trials, notes = check_sweep(text)
    assert [sorted(trial.settings.keys() & {"num_epochs", "n_step"}) for trial in trials] == [
        ["num_epochs"],
        [],
        ["n_step"],
    ]
    assert "algo=ppo,seed=0" in notes and "no use for --n_step" in notes
    for trial in trials:
        assert "Warning" not in notes_of(plan_run(**trial.settings))
    with pytest.raises(SettingsError, match=r"^algo=ppo,seed=0: This sweep has no use for --rnn_type: .*--use_rnn\.$"):
        check_sweep(f"{text}\nrnn_type: lstm")


def test_a_setting_from_an_rllib_file_that_no_trial_reads_is_a_warning():
    _, notes = check_sweep("a: {run: PPO, env: 'edge_envs:PictureQuiz', config: {model: {fcnet_hiddens: [32]}}}")
    assert "Warning: This run has no use for --encoder_mlp_layers" in notes


def test_a_sweep_that_was_started_with_an_unread_setting_and_other_defaults_resumes():
    [trial], _ = check_sweep("env: toy_discrete")
    trial.folder.path.mkdir(parents=True)
    trial.folder.config.write_text(json.dumps(trial.plan.record(trial.folder) | {"rnn_type": "lstm", "gamma": 0.5}))
    assert "no use for --rnn_type" in check_sweep("env: toy_discrete\nrnn_type: lstm")[1]


@pytest.mark.parametrize("name", ["learning_rates", "r2d2_ablation"])
def test_the_example_sweeps_pass_the_checks(name):
    path = ROOT / f"examples/sweeps/{name}.yaml"
    trials = read_sweep(path, {"env": "toy_discrete"}).trials
    assert len(check_trials(trials, Path("out").absolute(), SweepResources(Path("out"), 2, 2**40))) == len(trials)
