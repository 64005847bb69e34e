"""Kills, full disks, damaged files and NaN never cost the last good checkpoint."""

import itertools
import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PROCESSES, QUICK, USER_ENVS, Training, load, read_lines, wait_until

import asyncrl
from asyncrl.runner.executors.base import describe_failure
from asyncrl.runs.checkpoints import read_checkpoint
from asyncrl.workers.weight_sync import WeightSync

RUN = Path("train_dir/run")


def train(**settings):
    return asyncrl.run(**QUICK | {"env": "toy_discrete", "experiment": "run", "train_for_steps": 320} | settings)


def limit_files(training, size):
    for process in training.processes():
        process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_training_outlasts_a_full_disk_and_a_last_save_that_fails_is_an_error():
    settings = PROCESSES | {"algo": "dqn", "replay_start": 100, "save_every_sec": 0.3, "eval_every_steps": 500}
    with Training(env="toy_discrete", train_for_steps=10**9, **settings) as training:
        wait_until(lambda: list(RUN.glob("checkpoints/step_*")) and (RUN / "metrics.jsonl").stat().st_size > 8000)
        limit_files(training, max((RUN / "metrics.jsonl").stat().st_size + 100, 12_000))
        training.wait_for("Cannot save a checkpoint")
        training.wait_for("Cannot write the log or the metrics")
        kept = load(RUN)["progress"]["steps"]
        limit_files(training, resource.RLIM_INFINITY)
        training.wait_for("Saving works again")
        training.wait_for_updates()
        limit_files(training, (RUN / "metrics.jsonl").stat().st_size)
        training.worker("learner").rlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        training.process.terminate()
        assert training.finish() == 1
    assert "learner failed. Cannot save a checkpoint" in training.output
    assert "Traceback" not in training.output
    assert load(RUN)["progress"]["steps"] > kept
    assert read_lines(RUN)
    assert not list(RUN.rglob("*.partial"))


def test_a_run_resumes_at_once_after_sigkill_and_its_metrics_go_on():
    with Training(env="toy_discrete", save_every_sec=0.001, train_for_steps=10**9, **PROCESSES) as training:
        training.wait_for_updates()
        training.worker("rollout 0").suspend()  # it outlives the runner, and must not hold the lock
        training.process.kill()
        training.process.wait()
        stray = RUN / "checkpoints/.step_1.pt.partial"
        stray.touch()
        before = [line["steps"] for line in read_lines(RUN)]
        after = asyncrl.run(
            experiment="run", serial_mode=True, save_every_sec=60, train_for_steps=before[-1] + 5000
        ).summary
        assert training.finish() == -signal.SIGKILL
    steps = [line["steps"] for line in read_lines(RUN)]
    assert steps[0] == before[0] and steps[-1] == after["steps"] > before[-1]
    for name in ("steps", "updates", "seconds"):
        assert all(a[name] <= b[name] for a, b in itertools.pairwise(read_lines(RUN)))
    assert not stray.exists()


def test_neither_a_stop_nor_a_resume_repeats_a_count_of_steps(tmp_path):
    kwargs = {"how": "slow", "at": 17, "marker": str(tmp_path / "once")}
    slow = {"env": f"{USER_ENVS}:Faulty", "env_kwargs": kwargs, "experiment_summaries_interval": 0.1}
    train(**slow, train_for_steps=None, train_for_seconds=1)
    train(**slow, train_for_seconds=None)
    steps = [line["steps"] for line in read_lines(RUN)]
    assert steps == sorted(set(steps)) and 64 in steps


def test_milestones_are_permanent_and_stand_in_for_damaged_checkpoints(capsys):
    train(save_milestones_every_steps=100, keep_checkpoints=1, save_every_sec=0.001)
    milestones = sorted(RUN.glob("checkpoints/milestones/*"))
    assert [read_checkpoint(path)["progress"]["steps"] for path in milestones] == [128, 224, 320]
    [latest] = RUN.glob("checkpoints/step_*")
    data = bytearray(latest.read_bytes())
    data[len(data) // 2] ^= 1
    latest.write_bytes(data)
    milestones[-1].write_bytes(b"")
    asyncrl.run(experiment="run", train_for_steps=416)
    assert f"{latest.absolute()} is damaged. Using step_000000000224.pt" in capsys.readouterr().out
    assert len(list(RUN.glob("checkpoints/milestones/*.pt"))) == 4


def test_a_kill_before_the_first_file_is_whole_leaves_a_usable_folder():
    RUN.mkdir(parents=True)
    (RUN / ".config.json.partial").write_text("{")
    assert train().summary["steps"] == 320


def test_a_summary_that_is_behind_its_checkpoint_is_not_the_result():
    train()
    (RUN / "summary.json").write_text(json.dumps({"steps": 5}))
    assert train().summary["steps"] == 320


@pytest.mark.parametrize("algo", ["appo", "dqn", "a3c"])
def test_weights_that_overflow_end_the_run_and_reach_no_file(algo):
    train(algo=algo, **({"replay_start": 64} if algo == "dqn" else {}))
    with pytest.raises(asyncrl.RunError, match=r"NaN or infinite.*Lower --learning_rate"):
        asyncrl.run(experiment="run", learning_rate=3e38, save_every_sec=0.001, train_for_steps=10**6)
    for path in RUN.glob("checkpoints/*.pt"):
        assert all(x.isfinite().all() for x in read_checkpoint(path)["model"].values())
    assert not [word for word in ("NaN", "Infinity") for name in RUN.glob("*.json*") if word in name.read_text()]


def test_an_action_that_is_not_finite_never_reaches_an_env():
    train(env="Pendulum-v1", train_for_steps=32)
    [path], checkpoint = RUN.glob("checkpoints/step_*"), load(RUN)
    checkpoint["model"] = {name: x * torch.nan for name, x in checkpoint["model"].items()}
    torch.save(checkpoint, path)
    with pytest.raises(asyncrl.RunError, match="gave an action that is NaN"):
        asyncrl.run(experiment="run", train_for_steps=64)


def test_weights_that_stop_arriving_end_the_run(monkeypatch):
    fetch = WeightSync.fetch
    monkeypatch.setattr(WeightSync, "fetch", lambda self: fetch(self) if self.version < 3 else None)
    with pytest.raises(asyncrl.RunError, match=r"not reaching inference.*policy lag has grown"):
        train(train_for_steps=10_000)


def test_a_gpu_that_is_out_of_memory_names_the_flags_to_lower():
    message = describe_failure(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"))
    assert "The GPU is out of memory. Lower --batch_size" in message
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert "The machine is out of memory" in describe_failure(caught.value)


@pytest.mark.parametrize("command", [["evaluate", RUN], ["enjoy", RUN, "--video=a.gif"], ["train", "--experiment=run"]])
def test_a_strangers_run_runs_none_of_the_code_that_it_names(command):
    train()
    Path("theirs.py").write_text("open('ran', 'w')")
    [path], checkpoint = RUN.glob("checkpoints/step_*"), load(RUN)
    checkpoint["config"]["env"] = "theirs:CartPole-v1"
    torch.save(checkpoint, path)
    (RUN / "config.json").write_text(json.dumps(checkpoint["config"]))
    ran = subprocess.run([sys.executable, "-m", "asyncrl", *command], capture_output=True, text=True, timeout=120)
    assert (ran.returncode, Path("ran").exists()) == (2, False)
    assert "--env theirs:CartPole-v1" in ran.stderr
