"""However a run ends, it says why, saves what it can and leaves nothing behind."""

import contextlib
import os
import signal
import time

import psutil
import pytest
from helpers import PROCESSES, QUICK, USER_ENVS, Training, load, read_json, read_lines, wait_until

import asyncrl


@pytest.mark.parametrize(
    ("number", "whom", "settings"),
    [
        (signal.SIGINT, "group", {"inference": "local"}),
        (signal.SIGTERM, "runner", {"inference": "central"}),
        (signal.SIGHUP, "everyone", {"inference": "local"}),
        (signal.SIGINT, "group", {"serial_mode": True}),
        (signal.SIGTERM, "everyone", {"algo": "a3c", "eval_every_steps": 1}),
    ],
    ids=["ctrl-c", "sigterm", "hang-up", "serial", "a3c while evaluating"],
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


@pytest.mark.full
def test_in_serial_mode_a_hung_env_does_not_hold_up_the_stop(tmp_path):
    kwargs = {"how": "hang", "at": 200, "marker": str(marker := tmp_path / "hanging")}
    with Training(env=f"{USER_ENVS}:Faulty", env_kwargs=kwargs, **QUICK) as training:
        wait_until(marker.exists)
        summary = training.stop()
    assert (summary["restarts"], load(training.run_dir)["progress"]["steps"]) == (0, summary["steps"])


def test_a_scheduler_saves_with_sigusr1_and_its_sigterm_is_no_crash_even_if_it_reaches_the_runner_last():
    with Training(env=f"{USER_ENVS}:WithAnEngine", **PROCESSES) as training:
        training.wait_for("First update")
        for process in training.processes():
            process.send_signal(signal.SIGUSR1)
        training.wait_for("Saved at")
        saved = load(training.run_dir)["progress"]["steps"]
        training.wait_for_updates()
        for process in sorted(training.processes(), key=lambda process: -len(process.parents())):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
            time.sleep(0.005)
        assert training.finish() == 143
    assert read_json(training.run_dir / "summary.json")["restarts"] == 0
    assert load(training.run_dir)["progress"]["steps"] > saved > 0
    assert training.log.count("is process") == 3


def test_under_nohup_a_hang_up_is_ignored_and_sigusr1_saves_in_serial_mode():
    with Training(["nohup"], env="doom_basic", **QUICK, experiment_summaries_interval=0.2) as training:
        training.wait_for("First update")
        for number in (signal.SIGHUP, signal.SIGUSR1):
            os.killpg(training.process.pid, number)
        training.wait_for("Saved at")
        training.wait_for_updates(2)
        assert training.stop()["restarts"] == 0


@pytest.mark.parametrize("whom", ["everyone", *(pytest.param(x, marks=pytest.mark.full) for x in ("runner", "serial"))])
def test_time_under_sigstop_is_neither_a_stall_nor_training(whom):
    settings = PROCESSES | {"serial_mode": whom == "serial", "stall_timeout_sec": 4}
    with Training(env="toy_discrete", **settings) as training:
        training.wait_for("Training.")
        started = time.monotonic()
        training.wait_for("First update")
        processes = training.processes() if whom == "everyone" else [psutil.Process(training.process.pid)]
        for process in processes:
            process.suspend()
        time.sleep(6)
        for process in processes:
            process.resume()
        training.wait_for_updates()
        elapsed, last = time.monotonic() - started, read_lines(training.run_dir)[-1]
        assert training.stop()["restarts"] == 0
    assert 0 < last["seconds"] < elapsed - 4


@pytest.mark.parametrize(("whom", "serial"), [("runner", True), ("group", True), ("worker", False), ("group", False)])
def test_sigkill_while_an_engine_starts_leaves_nothing(whom, serial):
    with Training(env="doom_battle", **PROCESSES | {"num_envs": 24, "serial_mode": serial}) as training:
        training.wait_for("Stops at" if serial else "rollout 1 is process", where="log")
        owner = psutil.Process(training.process.pid) if serial else training.worker("rollout 1")

        def caught_with_named_files():
            owner.suspend()
            paths = [mapped.path for mapped in owner.memory_maps() if mapped.path.startswith("/dev/shm/ViZDoom")]
            return any(map(os.path.exists, paths)) or owner.resume()

        wait_until(caught_with_named_files)
        if whom == "group":
            os.killpg(training.process.pid, signal.SIGKILL)
        else:
            owner.kill()
        assert training.finish() == (1 if whom == "worker" else -signal.SIGKILL)


@pytest.mark.full
def test_sigkill_to_the_runner_ends_a_worker_that_is_stuck_with_the_gil(tmp_path):
    kwargs = {"how": "hang_with_the_gil", "at": 200, "marker": str(marker := tmp_path / "hanging")}
    with Training(env=f"{USER_ENVS}:Faulty", env_kwargs=kwargs, **PROCESSES) as training:
        wait_until(marker.exists)
        training.process.kill()
        assert training.finish() == -signal.SIGKILL


@pytest.mark.parametrize("settings", [{}, {"serial_mode": True}], ids=str)
def test_sigkill_to_the_runner_leaves_no_worker_or_engine(settings):
    with Training(env="doom_battle", **PROCESSES, **settings) as training:
        training.wait_for("First update")
        training.process.kill()
        assert training.finish() == -signal.SIGKILL


@pytest.mark.parametrize(
    ("how", "cause"),
    [("kill", "It was killed by SIGKILL"), pytest.param("suspend", "It was stuck", marks=pytest.mark.full)],
)
def test_a_dead_or_stuck_learner_ends_the_run_by_name(how, cause):
    with Training(env="doom_battle", inference="central", stall_timeout_sec=6, **PROCESSES) as training:
        training.wait_for("First update")
        getattr(training.worker("learner"), how)()
        assert training.finish() == 1
    assert f"learner failed. {cause}" in training.output


@pytest.mark.parametrize(
    ("env", "cause"),
    [("fails_in_a_worker", "OSError: no licence for a second copy"), ("Faulty", "ValueError: the simulator blew up")],
)
def test_an_env_that_cannot_start_or_keeps_failing_ends_the_run_with_its_traceback(env, cause):
    after_the_trial_steps = {"env_kwargs": {"at": 6}} if env == "Faulty" else {}
    with Training(env=f"{USER_ENVS}:{env}", **after_the_trial_steps, **PROCESSES) as training:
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


def test_a_signal_before_the_checks_have_passed_overwrites_nothing():
    run = asyncrl.run(**QUICK, env="toy_discrete", experiment="run", train_for_steps=64).run_dir
    with Training(env="toy_discrete", restart_behavior="overwrite") as training:
        process = psutil.Process(training.process.pid)
        wait_until(lambda: any("libtorch" in mapped.path for mapped in process.memory_maps()))
        process.send_signal(signal.SIGINT)
        assert training.finish() == 130
    assert load(run)["progress"]["steps"] == 64


@pytest.mark.full
def test_in_serial_mode_a_stop_does_not_wait_for_a_long_evaluation():
    settings = QUICK | {"env_kwargs": {"length": 10**9}, "eval_every_steps": 32, "eval_max_episode_steps": 10**9}
    with Training(env=f"{USER_ENVS}:Counter", **settings) as training:
        training.wait_for("First update")
        assert training.stop()["steps"] == load(training.run_dir)["progress"]["steps"] > 0


@pytest.mark.parametrize("serial", [False, True])
def test_every_env_is_closed_even_a_slow_one(serial, tmp_path):
    settings = QUICK | {
        "serial_mode": serial,
        "num_workers": 2,
        "env_kwargs": {"folder": str(tmp_path), "seconds": 2.5},
    }
    asyncrl.run(**settings, env=f"{USER_ENVS}:Closing", train_for_steps=100)
    assert sorted(path.name for path in tmp_path.glob("closed_*")) == [f"closed_{i}" for i in range(4)]
