"""Sweep files, and running their trials."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import USER_ENVS, command, in_process, on_loopback_alone, read_json, read_lines, wait_until

from asyncrl.core.errors import SettingsError
from asyncrl.experiments.sweeps.grid import read_sweep
from asyncrl.experiments.sweeps.planning import SweepResources, check_trials

SMALL = "env: toy_discrete\nserial_mode: true\nnum_envs: 4\nrollout: 8\nbatch_size: 32\ndevice: cpu\n"


def sweep(text, **flags):
    Path("grid.yaml").write_text(text)
    return read_sweep(Path("grid.yaml"), flags)


def test_grids_variants_and_seeds_multiply():
    found = sweep(
        "experiment: '007'\nenv: CartPole-v1\nlearning-rate: {grid_search: [1e-4, 3e-4]}\nseeds: [4, 5]\nnum_envs: 8\n"
        "env_kwargs: {size: {grid_search: [1]}}\ngamma: 0.5\n"
        "variants:\n  on:\n  ../off: {learning_rate: 1, seed: 9, num_envs_per_worker: 2}\n",
        gamma=0.9,
    )
    assert found.location == {"experiment": "007"}
    names = [f"on,learning_rate={rate},size=1,seed={seed}" for rate in (0.0001, 0.0003) for seed in (4, 5)]
    assert [trial.name for trial in found.trials[:4]] == names
    [last] = found.trials[4:]
    assert last.name.startswith("_._off,size=1,seed=9_")
    same = {"env": "CartPole-v1", "env_kwargs": {"size": 1}, "gamma": 0.9}
    assert last.settings == same | {"variant": "../off", "learning_rate": 1, "seed": 9, "num_envs_per_worker": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no settings"),
        ("gama: 1", "Did you mean --gamma"),
        ("gamma: [0.9, 0.99]", "must be a number"),
        ("gamma: {grid_search: []}", "lists its values"),
        ("gamma: {grid_search: [0.9, 2]}", "at most 1"),
        ("gamma: {grid_search: [0.9, 0.9]}", "2 trials would be"),
        ("seeds: 0", "seeds must be"),
        ("seeds: [1, x]", "seeds must be"),
        ("seeds: 1B", "more than 10,000"),
        ("seeds: 2\nseed: 1", "Keep one"),
        ("variants: [a, b]", "must map names"),
        ("variants: {a: {}, a: {}}", "set twice"),
        ("variants: {a: {experiment: b}}", "the whole sweep's"),
        ("restart_behavior: overwrite", "always resumes"),
    ],
)
def test_a_bad_file_gets_one_message(text, message):
    with pytest.raises(SettingsError, match=message):
        sweep(text)


def test_a_flag_ends_the_search_of_its_setting():
    [trial] = sweep("gamma: {grid_search: [0.1, 0.2]}\nenv_kwargs: {pays: {1: 10}}", gamma=0.5).trials
    assert (trial.name, trial.settings["gamma"], trial.settings["env_kwargs"]) == ("seed=0", 0.5, {"pays": {1: 10}})


def test_an_envs_own_arguments_do_not_make_a_file_rllibs():
    assert sweep("env-kwargs: {config: a, run: b}").trials[0].settings["env_kwargs"] == {"config": "a", "run": "b"}


def test_learning_settings_follow_the_first_machine_and_not_a_trials_cores():
    def sizes(cores):
        resources = SweepResources(Path(), cores, 2**40)
        [trial] = check_trials(sweep("env: toy_image\ndevice: cpu").trials, Path().absolute(), resources)
        resources.save()
        return {name: trial.settings.get(name) for name in ("num_envs", "batch_size", "rollout", "num_workers")}

    assert sizes(16) == sizes(1) == {"num_envs": 64, "batch_size": 1024, "rollout": 32, "num_workers": None}


def test_a_trial_keeps_the_default_schedule_although_its_batch_size_is_pinned():
    resources = SweepResources(Path(), 2, 2**40)
    [trial] = check_trials(sweep("env: doom_battle\ndevice: cpu").trials, Path().absolute(), resources)
    config = resources.plan(trial.settings).config
    assert config.schedule == trial.plan.config.schedule and config.largest_batch_size > config.batch_size


def test_a_started_trial_keeps_its_sizes_when_the_limit_is_raised():
    for limit in ("train_for_steps: 200", "train_for_steps: 10M\nstop_at_score: 0"):
        Path("sweep.yaml").write_text(f"env: toy_discrete\nserial_mode: true\nexperiment: a\n{limit}\n")
        assert in_process("sweep", "sweep.yaml") == 0
    [config] = map(read_json, Path("train_dir").rglob("config.json"))
    assert [config[name] for name in ("train_for_steps", "num_envs", "batch_size", "num_epochs")] == [10**7, 4, 128, 8]


def test_every_trial_is_checked_before_any_starts_and_a_dry_run_writes_nothing(capsys):
    sweep(f"{SMALL}variants: {{good: , bad: {{algo: dqn, env: Pendulum-v1}}, worse: {{batch_size: 33}}}}")
    assert in_process("sweep", "grid.yaml") == 2
    output = capsys.readouterr().err
    assert "bad,seed=0: dqn learns a value for each action" in output and "worse,seed=0: --batch_size=33" in output
    sweep(f"{SMALL}seeds: 2")
    assert in_process("sweep", "grid.yaml", "--dry_run", "--train_for_steps=5") == 0
    assert (
        "seed=1  (new)  algo=appo env=toy_discrete num_envs=4 rollout=8 batch_size=32 train_for_steps=5"
        in capsys.readouterr().out
    )
    assert list(Path().iterdir()) == [Path("grid.yaml")]


BROKEN = f"variants: {{broken: {{env: '{USER_ENVS}:Faulty', env_kwargs: {{at: 6}}}}, sound: }}"


def test_a_failed_trial_stops_no_other_and_a_finished_one_is_not_run_again(capsys):
    sweep(f"{SMALL}train_for_steps: 200\n{BROKEN}")
    assert in_process("sweep", "grid.yaml") == 1
    output = capsys.readouterr()
    assert "1 of 2 trials failed: broken,seed=0." in output.err and "the simulator blew up" in output.out
    assert read_json("train_dir/grid/sound,seed=0/config.json")["variant"] == "sound"
    sweep(f"{SMALL}train_for_steps: 200\nvariants: {{sound: }}")
    assert in_process("sweep", "grid.yaml") == 0
    assert "1 of them finished" in (output := capsys.readouterr().out) and "Started" not in output
    assert in_process("sweep", "grid.yaml", "--gamma=0.5") == 2
    assert "started with gamma=0.99, and would now have 0.5" in capsys.readouterr().err


def start(*arguments, launcher=(), **options):
    process = psutil.Popen([*launcher, sys.executable, "-m", "asyncrl.sweep", "grid.yaml", *arguments], **options)
    logs = [Path(f"train_dir/grid/seed={seed}/train.log") for seed in (0, 1)]
    wait_until(lambda: process.poll() is not None or all(x.exists() and "First update" in x.read_text() for x in logs))
    return process, process.children(recursive=True)


def test_an_interrupted_sweep_saves_and_resumes_with_its_trials_on_cores_of_their_own():
    sweep(f"{SMALL}train_for_seconds: 200\nseeds: 3")
    process, started = start("--parallel=2")
    affinities = [set(x.cpu_affinity()) for x in started if "asyncrl.train" in x.cmdline()]
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130 and not any(x.is_running() for x in started)
    assert len(affinities) == 2 and (not set.intersection(*affinities) or len(os.sched_getaffinity(0)) == 1)
    assert not Path("train_dir/grid/seed=2").exists()
    steps = [read_json(f"train_dir/grid/seed={seed}/summary.json")["steps"] for seed in (0, 1)]
    sweep(f"{SMALL}train_for_steps: {max(steps) + 64}\nseeds: 2")
    assert in_process("sweep", "grid.yaml") == 0
    assert read_json("train_dir/grid/seed=0/config.json")["train_for_seconds"] is None
    for seed in (0, 1):
        assert (
            f"at {steps[seed]:,} steps"
            in Path(f"train_dir/grid/seed={seed}/train.log").read_text().partition("Resuming")[2]
        )
        assert read_lines(f"train_dir/grid/seed={seed}")[-1]["steps"] >= max(steps) + 64


@pytest.mark.full
def test_a_killed_sweep_leaves_no_trial_and_two_cannot_share_a_folder():
    sweep(f"{SMALL}train_for_seconds: 200\nseeds: 2")
    process, started = start("--parallel=2")
    second = command("sweep", "grid.yaml")
    process.kill()
    assert second.returncode == 2 and "Another run is using" in second.stderr
    wait_until(lambda: all(not x.is_running() or x.status() == psutil.STATUS_ZOMBIE for x in started), 30)


@pytest.mark.full
def test_trials_run_stop_and_fail_on_a_ray_cluster():
    environment = os.environ | {"RAY_ADDRESS": "local"}
    on_ray, launcher = (
        ("--executor=ray", f"--cores_per_trial={max(len(os.sched_getaffinity(0)) // 2, 1)}"),
        on_loopback_alone(),
    )
    sweep(f"{SMALL}train_for_seconds: 200\nseeds: 2")
    process, _ = start(*on_ray, launcher=launcher, env=environment)
    process.terminate()
    assert process.wait(90) == 143
    assert [json.loads(x.read_text())["outcome"] for x in Path("train_dir").rglob("summary.json")] == ["stopped"] * 2
    sweep(f"{SMALL}train_for_steps: 200\n{BROKEN}")
    line = [*launcher, sys.executable, "-m", "asyncrl.sweep", "grid.yaml", *on_ray]
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 1 and "the simulator blew up" in done.stdout and "Finished sound" in done.stdout
