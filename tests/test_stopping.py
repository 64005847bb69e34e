"""However a run ends, it says why, saves what it can and leaves nothing behind."""

import os
import signal

import pytest
from helpers import QUICK, USER_ENVS, Training, load, read_json, wait_until

import asyncrl

PROCESSES = {"num_workers": 2, "num_envs": 4, "batch_size": 64, "device": "cpu"}


@pytest.mark.parametrize(
    ("number", "whom", "settings"),
    [
        (signal.SIGINT, "group", {"inference": "local"}),
        (signal.SIGTERM, "runner", {"inference": "central"}),
        (signal.SIGTERM, "everyone", {"inference": "local"}),
        (signal.SIGINT, "group", {"serial_mode": True}),
        (signal.SIGTERM, "everyone", {"algo": "a3c", "eval_every_steps": 1}),
    ],
    ids=["ctrl-c", "sigterm", "scheduler", "serial", "a3c while evaluating"],
)
def test_a_signal_saves_and_exits(number, whom, settings):
    with Training(env="doom_battle", **PROCESSES, **settings) as training:
        training.wait_for("First update")
        if whom == "group":
            os.killpg(training.process.pid, number)
        for process in {"group": [], "runner": [training.process], "everyone": training.processes()}[whom]:
            process.send_signal(number)
        assert training.finish() == 128 + number
    assert "Traceback" not in training.output
    assert training.output.splitlines()[-1] == f"Run folder: {training.run_dir}"
    summary = read_json(training.run_dir / "summary.json")
    assert (summary["outcome"], summary["restarts"]) == ("stopped", 0)
    assert load(training.run_dir)["progress"]["steps"] == summary["steps"] > 0


def test_ctrl_c_during_start_up():
    with Training(env="doom_battle", **PROCESSES | {"num_envs": 24}) as training:
        training.wait_for("Stops at")
        wait_until(lambda: any(worker.children() for worker in training.workers()))
        os.killpg(training.process.pid, signal.SIGINT)
        assert training.finish() == 130
    assert "Traceback" not in training.output


def test_a_hung_env_does_not_hold_up_the_stop(tmp_path):
    marker = tmp_path / "hanging"
    kwargs = {"how": "hang", "at": 200, "marker": str(marker)}
    with Training(env=f"{USER_ENVS}:Faulty", env_kwargs=kwargs, **PROCESSES) as training:
        wait_until(marker.exists)
        training.process.terminate()
        assert training.finish() == 143
    assert load(training.run_dir)["progress"]["steps"] > 0


@pytest.mark.parametrize("settings", [{}, {"serial_mode": True}], ids=str)
def test_sigkill_to_the_runner_leaves_no_worker_or_engine(settings):
    with Training(env="doom_battle", **PROCESSES, **settings) as training:
        training.wait_for("First update")
        training.process.kill()
        assert training.finish() == -signal.SIGKILL


@pytest.mark.parametrize(("index", "name"), [(0, "learner"), (1, "inference 0"), (-1, "rollout 1")])
def test_a_killed_worker_ends_the_run_by_name(index, name):
    with Training(env="doom_battle", inference="central", **PROCESSES) as training:
        training.wait_for("First update")
        training.workers()[index].kill()
        assert training.finish() == 1
    assert f"{name} failed. It was killed by SIGKILL" in training.output
    assert name == "learner" or load(training.run_dir)["progress"]["steps"] > 0


@pytest.mark.parametrize(
    ("env", "cause"),
    [("fails_in_a_worker", "OSError: no licence for a second copy"), ("Faulty", "ValueError: the simulator blew up")],
)
def test_an_env_that_cannot_start_or_keeps_failing_ends_the_run_with_its_traceback(env, cause):
    with Training(env=f"{USER_ENVS}:{env}", **PROCESSES) as training:
        assert training.finish() == 1
    message = training.output[training.output.index("asyncrl train: rollout 0 failed") :]
    assert 'user_envs.py", line' in message
    assert cause in message
    assert cause in (training.run_dir / "train.log").read_text()


def test_one_fault_is_counted_and_survived(tmp_path):
    kwargs = {"at": 10, "marker": str(tmp_path / "once")}  # later than the few steps that time the env
    result = asyncrl.run(**QUICK, env=f"{USER_ENVS}:Faulty", env_kwargs=kwargs, train_for_steps=200)
    assert (result.summary["restarts"], result.summary["score_mean"]) == (1, 3)


def test_rare_faults_end_the_run_once_they_pass_the_hourly_limit():
    with pytest.raises(asyncrl.RunError, match=r"(?s)max_restarts_per_hour=7.*the simulator blew up"):
        asyncrl.run(**QUICK, env=f"{USER_ENVS}:Faulty", env_kwargs={"at": 30}, max_restarts_per_hour=7)


def test_every_env_is_closed(tmp_path):
    settings = QUICK | {"serial_mode": False, "num_workers": 2, "env_kwargs": {"folder": str(tmp_path)}}
    asyncrl.run(**settings, env=f"{USER_ENVS}:Closing", train_for_steps=100)
    assert sorted(path.name for path in tmp_path.glob("closed_*")) == [f"closed_{i}" for i in range(4)]
