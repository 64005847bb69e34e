"""A resume loses nothing, and never mixes the scores of two tasks."""

import json
import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from edge_envs import Dial, MaskMethod, Quiz
from helpers import QUICK, ROOT, in_process, load, read_json, read_lines

import asyncrl
from asyncrl.runs.checkpoints import read_checkpoint

RUN = Path("train_dir/run")
BEST = RUN / "checkpoints/best.pt"
SETTINGS = QUICK | {"env": Quiz, "experiment": "run", "train_for_steps": 320}


def train(**settings):
    return asyncrl.run(**SETTINGS | settings)


def progress_of(path):
    return read_checkpoint(path)["progress"]


@pytest.mark.parametrize("loss", ["deleted", "damaged"])
def test_with_no_latest_checkpoint_a_run_goes_on_from_the_best(loss, capsys):
    train(train_for_steps=1600)
    before, lines = progress_of(BEST), read_lines(RUN)
    for path in RUN.glob("checkpoints/step_*"):
        path.unlink() if loss == "deleted" else path.write_bytes(b"")
    assert asyncrl.evaluate_run(RUN, env=Quiz, episodes=1)["steps"] == before["steps"]
    train(train_for_steps=1632)
    assert f"Resuming from best.pt, at {before['steps']:,} steps" in capsys.readouterr().out
    assert progress_of(BEST)["best"] >= before["best"]
    assert read_lines(RUN)[: len(lines)] == lines


def test_metrics_from_after_the_checkpoint_are_set_aside():
    train()
    earlier = BEST.read_bytes()
    train(train_for_steps=640)
    lost = read_lines(RUN)[10:]
    shutil.rmtree(BEST.parent)
    BEST.parent.mkdir()
    BEST.write_bytes(earlier)
    train(train_for_steps=352)
    assert [line["steps"] for line in read_lines(RUN)] == [*range(32, 353, 32)]
    assert [*map(json.loads, (RUN / "metrics_dropped.jsonl").read_text().splitlines())] == lost
    assert [line["steps"] for line in lost] == [*range(352, 641, 32)]


def test_a_deleted_best_checkpoint_is_written_again():
    train(env_kwargs={"prize": 0})
    BEST.unlink()
    train(train_for_steps=352, env_kwargs={"prize": 0})
    assert progress_of(BEST)["steps"] == 352


@pytest.mark.parametrize("algo", ["appo", "dqn"])
@pytest.mark.parametrize("only_the_best_is_left", [False, True])
def test_another_task_starts_its_scores_afresh_and_keeps_the_old_best(algo, only_the_best_is_left, capsys):
    train(algo=algo, env_kwargs={"wage": 10})
    old = BEST.read_bytes()
    for path in RUN.glob("checkpoints/step_*") if only_the_best_is_left else ():
        path.unlink()
    summary = train(algo=algo, env_kwargs={"turn": 1}, stop_at_score=2, train_for_steps=384).summary
    assert (summary["outcome"], summary["steps"]) == ("train_for_steps", 384) and summary["score_mean"] <= 1
    assert progress_of(BEST)["best"] == [64, summary["score_mean"]]
    assert (RUN / "checkpoints/best_until_320.pt").read_bytes() == old
    assert "scores start afresh" in capsys.readouterr().out


def test_a_best_checkpoint_that_was_scored_another_way_is_kept():
    train()
    by_training = BEST.read_bytes()
    train(train_for_steps=384, eval_every_steps=64)
    assert (RUN / "checkpoints/best_until_320.pt").read_bytes() == by_training
    evaluated = BEST.read_bytes()
    train(train_for_steps=448, eval_every_steps=0)
    assert (RUN / "checkpoints/best_until_384.pt").read_bytes() == evaluated
    assert progress_of(BEST)["steps"] == 448


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_project_folder_can_be_moved(how, capsys, monkeypatch, tmp_path):
    Path("old").mkdir()
    shutil.copy(ROOT / "tests/edge_envs.py", "old/env.py")
    monkeypatch.chdir("old")
    size = train(algo="dqn", env="env.py:Quiz").summary["replay_size"]
    monkeypatch.chdir(how(tmp_path / "old", tmp_path / "new"))
    assert "already finished" not in capsys.readouterr().out
    train(algo="dqn", env="env.py:Quiz", train_for_steps=352)
    output = capsys.readouterr().out
    assert f"Restored the replay, with {size} steps" in output and "afresh" not in output
    assert not list(RUN.glob("checkpoints/best_until*"))


def test_another_file_of_the_same_name_is_another_task(capsys):
    for folder, wage in (("a", 1), ("b", 2)):
        Path(folder).mkdir()
        Path(folder, "env.py").write_text(f"import edge_envs\ndef make(): return edge_envs.Quiz(0, {wage})\n")
        assert train(env=f"{folder}/env.py:make", train_for_steps=32 * wage).summary["score_mean"] == wage


def test_a_moved_sweep_resumes(capsys, monkeypatch, tmp_path):
    Path("old").mkdir()
    shutil.copy(ROOT / "tests/edge_envs.py", "old/env.py")
    monkeypatch.chdir("old")
    Path("grid.yaml").write_text(json.dumps(QUICK | {"env": "env.py:Quiz", "train_for_steps": 64}))
    assert in_process("sweep", "grid.yaml") == 0
    monkeypatch.chdir(shutil.move(tmp_path / "old", tmp_path / "new"))
    assert in_process("sweep", "grid.yaml", "--dry_run") == 0
    assert "1 of them finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "flag"), [({"learning_rate": 0.1}, "--learning_rate"), ({"eval_every_steps": 8}, "--eval_every_steps")]
)
def test_a_finished_run_says_why_new_settings_would_do_nothing(changes, flag, capsys):
    train()
    with pytest.raises(asyncrl.SettingsError, match=rf"reached train_for_steps=320.*new {flag} would never be used"):
        train(**changes)
    train(learner_threads=2, train_for_steps=100)
    assert "already finished" in capsys.readouterr().out


def test_a_full_disk_is_named_as_the_cause(monkeypatch):
    usage = namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(0))
    with pytest.raises(asyncrl.SettingsError, match="is full: 0 bytes is free"):
        train(algo="dqn")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(2_000_000))
    with pytest.raises(asyncrl.SettingsError, match=r"may take \d+\.\d MB of disk, and 2.0 MB is free"):
        train(algo="dqn", train_for_steps=10**6)


def test_a_replay_is_kept_when_its_env_gains_a_mask(capsys):
    class Unmasked(Quiz):
        action_space = MaskMethod.action_space

    asyncrl.register_env("quiz", Unmasked)
    size = train(algo="dqn", env="quiz").summary["replay_size"]
    asyncrl.register_env("quiz", MaskMethod)
    for steps, restored in ((384, size), (448, size + 64)):
        assert train(algo="dqn", env="quiz", train_for_steps=steps).summary["restarts"] == 0
        assert f"Restored the replay, with {restored} steps" in capsys.readouterr().out


def test_a_run_of_format_1_keeps_its_way_of_mapping_one_sided_actions():
    def env():
        return Dial("-inf", -5, -6)

    train(env=env, center_one_sided_actions=False)
    for path in RUN.glob("checkpoints/*.pt"):
        saved = torch.load(path, weights_only=True)
        del saved["spaces"]["centered"], saved["spaces"]["float64"], saved["config"]["center_one_sided_actions"]
        torch.save(saved | {"format_version": 1}, path)
    (RUN / "config.json").write_text(json.dumps(saved["config"]))
    assert asyncrl.load_policy(RUN).act(np.eye(4)[0], deterministic=True)[0] == -5
    assert train(env=env, train_for_steps=640).summary["score_mean"] == -1
    assert not load(RUN)["spaces"]["centered"] and not read_json(RUN / "config.json")["center_one_sided_actions"]
