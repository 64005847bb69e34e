"""Sample Factory's commands run, and mean what they mean there or say how they differ."""

import re
from pathlib import Path

import gymnasium
import pytest
from helpers import QUICK, ROOT, in_process, make_config, plan_run

import asyncrl
from asyncrl.cli.flags import split_arguments
from asyncrl.config.context import ENV_FAMILIES
from asyncrl.config.fields import settings_of
from asyncrl.config.sample_factory import ENV_NAMES, SampleFactoryEnjoyFlags, SampleFactorySettings, differences
from asyncrl.config.settings import Config
from asyncrl.envs.atari.protocol import named_protocol

AMBIGUOUS_FLAGS = {"learning_rate": 1e-4, "kl_loss_coeff": 0.1, "with_vtrace": True}


def plan_line(line):
    """On two workers, whatever the line asks for."""
    words, flags = split_arguments([*line.split(), "--num_workers=2", "--num_envs_per_worker=4"], [Config])
    assert not words
    return plan_run(**flags)


@pytest.mark.parametrize(
    ("line", "warned"),
    [
        (
            "--env=doom_benchmark --algo=APPO --env_frameskip=4 --use_rnn=True --batch_size=4096 --res_w=128 "
            "--res_h=72 --wide_aspect_ratio=False --policy_workers_per_policy=2 --worker_num_splits=2",
            "policy_workers_per_policy worker_num_splits",
        ),
        (
            "--env=doom_duel_bots --gamma=0.995 --env_frameskip=2 --reward_scale=0.5 --num_policies=2 --with_pbt=True "
            "--benchmark=False --pbt_replace_reward_gap=0.2 --pbt_replace_reward_gap_absolute=3.0 "
            "--pbt_period_env_steps=5000000 --save_milestones_sec=1800",
            "save_milestones_sec pbt_replace_reward_gap_absolute",
        ),
        (
            "--env=atari_breakout --summaries_use_frameskip=False --normalize_input=True --normalize_returns=True "
            "--async_rl=True --wandb_user=me --wandb_project=p --wandb_group=g --wandb_tags test doom",
            "normalize_input wandb_project wandb_user wandb_group wandb_tags summaries_use_frameskip",
        ),
        (
            "--env=CartPole-v1 --use_rnn=False --recurrence=1 --with_vtrace=False --reward_scale=0.1 "
            "--experiment_summaries_interval=10 --value_bootstrap=True --decorrelate_envs_on_one_worker=False",
            "",
        ),
        (
            "--env=mujoco_ant --res_w=64 --recurrence=8 --value_bootstrap=False --batched_sampling=True "
            "--obs_scale=255 --reward_clip=1 --benchmark=True --decorrelate_envs_on_one_worker=True",
            "res_w recurrence value_bootstrap batched_sampling obs_scale reward_clip benchmark "
            "decorrelate_envs_on_one_worker",
        ),
    ],
    ids=["benchmark", "duel", "atari", "gym", "mujoco"],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_a_command_is_accepted_and_each_flag_without_effect_is_named(line, warned):
    warnings = [re.split(r": | has no effect", note)[1] for note in plan_line(line).notes if "Warning:" in note]
    assert set(re.findall(r"--(\w+)", " ".join(warnings))) == set(warned.split())


def test_each_difference_of_meaning_is_printed_until_its_fix_is_given():
    fixes = {"lr_schedule": "constant", "kl_target": 0, "gae_lambda": 1, "appo_form": "clipped"}
    notes = plan_run(**AMBIGUOUS_FLAGS, ppo_clip_ratio=0.1).notes
    assert [sum(f"--{name} {value}" in note for note in notes) for name, value in fixes.items()] == [1] * 4
    assert not plan_run(**AMBIGUOUS_FLAGS, **fixes, ppo_clip_ratio=0.1).review.notes


@pytest.mark.parametrize("family", ENV_FAMILIES)
def test_the_reference_preset_has_no_differences(family):
    c = make_config(family, preset="reference", **AMBIGUOUS_FLAGS)
    assert (c.lr_schedule, c.use_kl_loss, c.kl_target, c.gae_lambda) == ("constant", True, 0, 1)
    assert not list(differences(c, AMBIGUOUS_FLAGS, family))


def test_env_names_are_translated_unless_the_user_has_registered_one():
    assert all(name in gymnasium.registry or named_protocol(name) for name in ENV_NAMES.values())
    assert make_config(env="mujoco_walker").env == "Walker2d-v4"
    assert asyncrl.make_env("atari_montezuma").action_space.n == 18
    asyncrl.register_env("mujoco_walker", lambda: gymnasium.make("CartPole-v1"))
    assert make_config(env="mujoco_walker").env == "mujoco_walker"


def test_enjoy_finds_the_run_by_its_experiment(capsys):
    asyncrl.run(**QUICK, env="CartPole-v1", train_dir="runs", experiment="pole", train_for_steps=32)
    line = ["enjoy", "--env=CartPole-v1", "--experiment=pole", "--train_dir=runs", "--max_num_episodes=2"]
    assert in_process(*line, "--algo=APPO", "--no_render", "--load_checkpoint_kind=best") == 0
    assert "2 episodes" in capsys.readouterr().out
    assert in_process(*line, "--save_video", "--no_render", "--max_episode_steps=3") == 0
    assert Path("runs/pole/replay.mp4").stat().st_size
    for wrong, message in (
        ("--algo=PPO", "trained with appo"),
        ("other", "already names"),
        ("--episodes=3", "Keep one"),
    ):
        assert in_process(*line, wrong) == 2 and message in capsys.readouterr().err
    assert in_process("enjoy", "--env=CartPole-v1") == 2 and "give --experiment" in capsys.readouterr().err


def test_the_docs_table_has_every_flag():
    text = (ROOT / "docs/sample-factory.md").read_text()
    assert not [
        name
        for name in (*settings_of(SampleFactorySettings), *settings_of(SampleFactoryEnjoyFlags))
        if name not in text
    ]
