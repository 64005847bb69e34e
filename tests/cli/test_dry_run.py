"""`train --dry_run`."""

import json
from pathlib import Path

import pytest
from helpers import QUICK, command, flags, in_process, plan_run, read_json

import asyncrl


def dry_run(*arguments):
    done = command("train", "--dry_run", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return {name: (entry["value"], entry["source"]) for name, entry in json.loads(done.stdout).items()}


def test_each_value_has_its_source_and_nothing_is_written():
    Path("mine.yaml").write_text("gamma: 0.9\nbatch_size: 64\nenv: CartPole-v1")
    before = set(Path().iterdir())
    settings = dry_run("--config", "mine.yaml", "--batch_size", 500, "--device", "cpu", "--experiment", "run")
    assert set(Path().iterdir()) == before
    assert settings["batch_size"] == (500, "flag")
    assert (settings["gamma"], settings["env"]) == ((0.9, "file"), ("CartPole-v1", "file"))
    assert settings["rollout"] == (25, "rule: a batch is whole rollouts")
    assert settings["optimizer"] == ("soap", "default of appo for discrete envs")
    assert settings["lr_schedule"] == ("linear_decay", "default for discrete envs")
    assert settings["value_loss_coeff"] == (0.5, "base default")
    assert not settings.keys() & {"rnn_type", "replay_ratio", "res_w"}


def test_it_shows_what_a_resume_would_use_and_leaves_the_run_alone():
    run = asyncrl.run(**QUICK, env="toy_discrete", experiment="run", train_for_steps=64).run_dir
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    settings = dry_run("--experiment", "run", "--train_for_steps", 128)
    assert (settings["batch_size"], settings["train_for_steps"]) == ((32, "resume"), (128, "flag"))
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before
    asyncrl.run(experiment="run", train_for_steps=128)
    used = read_json(run / "config.json")
    assert {name: used[name] for name in settings} == {name: value for name, (value, _) in settings.items()}


@pytest.mark.parametrize(
    ("settings", "name", "source"),
    [
        ({"preset": "reference"}, "rollout", "preset reference"),
        ({"algo": "rainbow"}, "n_step", "part of rainbow"),
        ({"use_rnn": True}, "optimizer", "default of appo for discrete envs, with use_rnn"),
        ({"algo": "a2c", "batch_size": 3}, "batch_size", "rule: one rollout of the learner's envs"),
        ({"env": "atari_pong", "preset": "reference"}, "atari_frame_size", "preset reference"),
    ],
    ids=str,
)
def test_a_source_names_its_table_or_rule(settings, name, source):
    assert plan_run(**settings).sources[name] == source


def test_the_table_and_the_start_of_a_run_show_the_same_sizes(capsys):
    arguments = flags(**QUICK, env="toy_discrete", train_for_steps=64)
    assert in_process("train", "--dry_run", *arguments) == 0
    lines = [line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()]
    assert ["rollout", "8", "flag"] in lines and not Path("train_dir").exists()
    assert in_process("train", *arguments) == 0
    assert "Batch size 32, rollout 8, optimiser soap, learning rate 0.003 (linear_decay)." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--json"], "--json is for --dry_run"), (["--dry_run", "--n_step=3"], "no use for")]
)
def test_bad_input_is_refused(arguments, message, capsys):
    assert in_process("train", "--env=toy_discrete", *arguments) == 2
    assert message in capsys.readouterr().err
