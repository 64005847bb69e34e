"""A wrong name gets the right suggestion, or none."""

import sys

import pytest
from helpers import in_process

from asyncrl.config.command_settings import EvaluateSettings
from asyncrl.config.fields import settings_of
from asyncrl.config.other_names import _SETTINGS
from asyncrl.config.settings import Config


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("train --ent_coef 0.01", "use --exploration_loss_coeff"),
        ("train --n_steps 128", "use --rollout"),
        ("train --total-timesteps 1000", "use --train_for_steps"),
        ("train --num_sgd_iter 3", "use --num_epochs"),
        ("evaluate run --n_eval_episodes 3", "use --episodes"),
        ("train --algo ddqn", "Did you mean double_dqn?"),
        ("train --env CartPole", "Did you mean CartPole-v1?"),
        ("train --env Pendulum-v0", "Did you mean Pendulum-v1?"),
        ("train --batchsize 3", "Did you mean --batch_size?"),
    ],
)
def test_a_typo_or_another_librarys_name_gets_ours(line, hint, capsys):
    assert in_process(*line.split()) == 2
    assert hint in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "train --env MinAtar/Breakout-v1",
        "train --env HalfCheetahBulletEnv-v0",
        "train --env doom_deathmatch_full",
        "train --rnn_num_layers 2",
        "train --decoder_mlp_size 2",
        "train --target_kl 0.1",
        "train --algo td3",
        "train --algo trpo",
        "evaluate run --n_steps 3",
    ],
)
def test_a_name_of_something_else_gets_no_guess(line, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "minatar", None)  # as if it were not installed
    assert in_process(*line.split()) == 2
    stderr = capsys.readouterr().err
    assert "Did you mean" not in stderr and "use --" not in stderr


def test_every_name_that_is_offered_exists():
    assert _SETTINGS.keys() <= settings_of(Config).keys() | settings_of(EvaluateSettings).keys()
