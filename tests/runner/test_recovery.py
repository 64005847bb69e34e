"""Workers and engines that die or hang are named, replaced and counted, and the run goes on."""

import re
import subprocess
import sys

import pytest
from helpers import PROCESSES, QUICK, USER_ENVS, Training, flags, load, read_json

import asyncrl
from asyncrl.core import log
from asyncrl.runner.executors.base import SIGNAL_DELAY_SEC
from asyncrl.runner.executors.stalls import StallDetector
from asyncrl.runner.fault_limits import FaultTracker
from asyncrl.system import heartbeat
from asyncrl.workers.component import Fault

FAULTY = f"{USER_ENVS}:Faulty"
REPLAY = {"replay_start": 100, "replay_ratio": 1}
PLACEMENTS = {
    "local": {"inference": "local"},
    "central": {"inference": "central", "use_rnn": True},
    "synchronous": {"algo": "ppo", "num_epochs": 1},
    "hogwild": {"algo": "a3c"},
    "replay": {"algo": "r2d2", **REPLAY},
}
MORE = {
    "central synchronous": {"algo": "ppo", "inference": "central", "policy_workers_per_policy": 2},
    "central replay": {"algo": "apex", "inference": "central", **REPLAY},
    "frame stacks": {"algo": "dqn", "env": "atari_pong", "replay_capacity": 5000, **REPLAY},
    **{algo: {"algo": algo} for algo in ("impala", "a2c", "pqn")},
}


@pytest.mark.parametrize("name", [*PLACEMENTS, *(pytest.param(name, marks=pytest.mark.full) for name in MORE)])
def test_killed_workers_are_replaced_in_every_placement(name):
    settings = PROCESSES | {"env": "toy_memory", "train_for_steps": 10**9} | (PLACEMENTS | MORE)[name]
    victims = ["rollout 0", "inference 0" if "central" in name else "rollout 1", "rollout 0"]
    with Training(**settings) as training:
        training.wait_for("First update")
        for count, victim in enumerate(victims, 1):
            training.worker(victim).kill()
            training.wait_for("has recovered", count, "log")
        training.wait_for_updates()
        assert training.stop()["restarts"] == 3
    assert re.findall(r"Restarting (.*)\. It was killed by SIGKILL", training.output) == victims


@pytest.mark.full
def test_a_worker_that_is_stopped_in_a_queue_is_the_one_blamed():
    with Training(env="toy_discrete", inference="central", stall_timeout_sec=4, **PROCESSES) as training:
        training.wait_for("First update")
        training.worker("inference 0").suspend()
        training.wait_for("inference 0 has recovered", where="log")
        training.wait_for_updates()
        assert training.stop()["restarts"] == 1
    assert "Restarting inference 0. It was stuck" in training.output


def test_a_killed_engine_and_a_frozen_one_are_both_survived():
    with Training(env="doom_battle", stall_timeout_sec=6, **PROCESSES) as training:
        training.wait_for("First update")
        training.kill_between_calls(training.worker("rollout 0").children()[0])
        training.worker("rollout 1").children()[0].suspend()
        training.wait_for("has recovered", 2, "log")
        training.wait_for_updates(2)
        assert training.stop()["restarts"] == 2
    assert "Rebuilding an env. In rollout 0" in training.output
    assert re.search(r'Restarting rollout 1\. It was stuck(.*\n)+.*doom/env\.py", line \d+ in step', training.log)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("segfault", r'signal 11 (.*\n)+.*user_envs.py", line \d+ in step'),
        pytest.param("hang_with_the_gil", r"stall_timeout_sec=15(.*\n)+.*in wait_for_a_mutex", marks=pytest.mark.full),
    ],
    ids=["segfault", "hang"],
)
def test_an_env_that_takes_its_worker_down_is_shown_by_its_stack_and_not_scored(how, cause, tmp_path):
    kwargs = {"how": how, "at": 200, "marker": str(tmp_path / "once")}
    with Training(env=FAULTY, env_kwargs=kwargs, stall_timeout_sec=15, train_for_steps=10**9, **PROCESSES) as training:
        training.wait_for("rollout 0 has recovered", where="log")
        summary = training.stop()
    assert (summary["restarts"], summary["score_mean"]) == (1, 3)
    assert re.search(f"Restarting rollout 0.*{cause}", training.log)


@pytest.mark.full
def test_a_worker_that_keeps_dying_ends_the_run_with_the_first_cause():
    settings = PROCESSES | {"inference": "central", "env_kwargs": {"how": "exit", "at": 8}}
    with Training(env=FAULTY, **settings) as training:
        assert training.finish() == 1
    cause = "rollout 0 failed 5 times with no full trajectory in between. The first time: It exited with status 7"
    assert cause in training.output
    assert read_json(training.run_dir / "summary.json")["outcome"] == "failed"
    assert load(training.run_dir)


@pytest.mark.full
def test_a_dead_evaluator_costs_one_evaluation(tmp_path):
    settings = PROCESSES | {"num_workers": 1, "eval_every_steps": 500, "train_for_steps": 10**9}
    kwargs = {"marker": str(tmp_path / "once")}
    with Training(env=f"{USER_ENVS}:crashes_in_evaluation", env_kwargs=kwargs, **settings) as training:
        training.wait_for("mean 3 over 10 episodes")
        assert training.stop()["restarts"] == 1
    assert "Restarting evaluator. It exited with status 7" in training.output


def test_a_slow_step_is_reported_and_tolerated(tmp_path, capsys):
    kwargs = {"how": "slow", "at": 10, "marker": str(tmp_path / "once")}
    result = asyncrl.run(**QUICK, env=FAULTY, env_kwargs=kwargs, train_for_steps=200, stall_timeout_sec=4.5)
    assert result.summary["restarts"] == 0
    assert result.summary["seconds"] >= 3
    assert "rollout 0 is slow: a step has taken" in capsys.readouterr().out


def test_the_timeout_is_for_one_env_and_not_for_all_of_a_workers():
    settings = QUICK | {"num_envs": 8, "env_kwargs": {"seconds": 0.4}, "stall_timeout_sec": 2}
    assert asyncrl.run(**settings, env=f"{USER_ENVS}:slow_to_start", train_for_steps=64).summary["steps"] == 64


def test_in_serial_mode_a_hung_env_is_interrupted_and_rebuilt(tmp_path):
    kwargs = {"how": "hang", "at": 10, "marker": str(tmp_path / "once")}
    with Training(**QUICK, env=FAULTY, env_kwargs=kwargs, train_for_steps=200, stall_timeout_sec=2) as training:
        assert training.finish() == 0
    assert read_json(training.run_dir / "summary.json")["restarts"] == 1
    assert "time.sleep(1000)" in training.log


@pytest.mark.full
def test_in_serial_mode_a_call_that_cannot_be_interrupted_ends_the_program():
    with Training(**QUICK, env=FAULTY, env_kwargs={"how": "hang_in_c", "at": 10}, stall_timeout_sec=2) as training:
        assert training.finish() == 1
    assert re.search(r"rollout 0 failed. It is stuck(.*\n)+.*in wait_for_a_mutex", training.output)


def test_an_env_that_never_starts_ends_the_run_with_its_stack():
    with Training(
        env=f"{USER_ENVS}:slow_to_start", env_kwargs={"seconds": 1000, "engine": True}, stall_timeout_sec=2
    ) as training:
        assert training.finish() == 1
    assert re.search(r"in slow_to_start(.*\n)+.*stall_timeout_sec=2", training.output)


@pytest.mark.full
def test_a_breakpoint_is_not_a_stall(tmp_path):
    (tmp_path / "paused.py").write_text(
        "import gymnasium\ndef make():\n    breakpoint()\n    return gymnasium.make('CartPole-v1')\n"
    )
    settings = QUICK | {"num_envs": 1, "env": "paused.py:make", "train_for_steps": 32, "stall_timeout_sec": 1.5}
    line = [sys.executable, "-m", "asyncrl.train", *flags(**settings)]
    typed = "__import__('time').sleep(3)\nc\n" * 3  # the probe builds the env up to twice, and then the worker does
    ran = subprocess.run(line, input=typed, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0
    assert "stuck" not in ran.stdout + ran.stderr


def test_faults_count_within_an_hour_and_in_a_row_for_each_worker():
    daily = FaultTracker(max_per_hour=1)
    for day in range(100):
        assert daily.add("rollout 0", Fault("crash"), day * 86_400) is None
        daily.recover("rollout 0", day * 86_400 + 1)
    faults = FaultTracker(max_per_hour=9)
    assert not any(faults.add(f"rollout {i % 2}", Fault(f"cause {i}"), i) for i in range(8))
    assert faults.add("rollout 1", Fault("last"), 8).endswith("The first time: cause 1")
    assert faults.add("rollout 2", Fault("other"), 9).endswith("=9. The first, in rollout 0: cause 0")
    assert len(faults.take_confirmed(9)) == 9
    assert faults.take_confirmed(9 + SIGNAL_DELAY_SEC) == [("rollout 2", Fault("other"))]


@pytest.mark.parametrize(("timeout", "stuck"), [(300, True), (0, False)])
def test_a_start_of_minutes_and_a_step_of_20_seconds_are_only_slow(timeout, stuck, monkeypatch):
    monkeypatch.setattr(heartbeat.clock, "read", lambda: 0.0)  # from a real time, sums of seconds would be rounded
    detector = StallDetector("rollout 0", timeout)
    with log.captured() as warnings:
        assert not any(detector.check(t // 100, t, starting=True) for t in range(500))
        assert not any(detector.check(t // 20, t) for t in range(500, 1000))
    assert [text.split(".")[0] for text in warnings] == [
        "rollout 0 is slow: its start has taken 30 s",
        "rollout 0 is slow: a step has taken 10 s",
    ]
    assert detector.check(49, 1281) == stuck
