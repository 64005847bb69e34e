"""Searches: their files, the trials that they draw and prune, resuming, and their reports."""

import math
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
from helpers import USER_ENVS, in_process, on_loopback_alone, read_json, wait_until

import asyncrl
from asyncrl.core.errors import SettingsError
from asyncrl.experiments.sweeps.grid import read_sweep
from asyncrl.experiments.sweeps.search_record import SearchTrial, read_search
from asyncrl.experiments.sweeps.space import Dimension
from asyncrl.experiments.sweeps.study import Study

SMALL = "serial_mode: true\nnum_envs: 4\nrollout: 8\nbatch_size: 32\ndevice: cpu\nupdate_mode: eager\n"
TOY = f"{SMALL}env: toy_discrete\ntrain_for_steps: 200\n"
FOLDER = Path("train_dir/search")
PAYING = """
import time
from asyncrl.envs.toys import DiscreteToy
class Paying(DiscreteToy):
    def __init__(self, pay, label):
        super().__init__()
        self.pay = pay
    def step(self, action):
        time.sleep(0.001)
        obs, _, *rest = super().step(action)
        return obs, self.pay, *rest
"""
LUCKY = """
import json, pathlib
from asyncrl.envs.toys import DiscreteToy
class Lucky(DiscreteToy):
    def __init__(self, steady):
        super().__init__()
        self.steady = steady
    def step(self, action):
        obs, _, *rest = super().step(action)
        repeats = pathlib.Path("train_dir/search").glob("*,seed=[12]/config.json")
        on_first_seed = all(json.loads(path.read_text())["env_kwargs"]["steady"] for path in repeats)
        return obs, 1.0 if self.steady else 2.0 * on_first_seed, *rest
"""


def write(text):
    Path("search.yaml").write_text(text)


def space(text, **flags):
    write(text)
    return read_sweep(Path("search.yaml"), flags).search


def test_ranges_and_choices_are_read_with_their_settings_types():
    found = space(
        "trials: 1K\nlearning-rate: {loguniform: [1e-4, 1e-2]}\nnum_epochs: {uniform: [1, 8]}\nseeds: [4, 5]\n"
        "gamma: {uniform: [0, 1]}\nencoder_mlp_layers: {choice: [[64], [64, 64]]}\nstop_at_score: 3\n"
        "env_kwargs: {choice: 2, wind: {uniform: [0, 5]}}\nrollout: {choice: [8, 16]}",
        rollout=4,
    )
    assert (found.budget, found.max_parallel(None), found.max_parallel(4096)) == (1000, 2 * 250, 2 * 1000)
    assert [(each.name, each.whole) for each in found.dimensions] == [
        *(("learning_rate", False), ("num_epochs", True), ("gamma", False)),
        *(("encoder_mlp_layers", False), ("env_kwargs.wind", False)),
    ]
    point = {"learning_rate": 1e-3, "num_epochs": 2, "gamma": 0.5, "encoder_mlp_layers": 1, "env_kwargs.wind": 1.5}
    first, second = found.trials(point, "a")
    assert (first.name, second.name) == ("a,seed=4", "a,seed=5")
    assert first.settings == {"learning_rate": 1e-3, "num_epochs": 2, "gamma": 0.5, "encoder_mlp_layers": (64, 64)} | {
        **{"env_kwargs": {"choice": 2, "wind": 1.5}, "rollout": 4, "variant": "a", "seed": 4}
    }


def test_rllibs_ranges_become_a_search():
    found = space(
        "pole:\n  run: PPO\n  env: CartPole-v1\n  num_samples: 7\n  stop: {timesteps_total: 1000}\n  config:\n"
        "    lr: {loguniform: [0.0001, 0.01]}\n    lambda: {uniform: [0.9, 1]}\n    num_sgd_iter: {choice: [2, 4]}\n"
    )
    [trial] = found.trials({"config.lr": 0.002, "config.lambda": 0.93, "config.num_sgd_iter": 1}, "a")
    assert [trial.settings[name] for name in ("learning_rate", "gae_lambda", "num_epochs")] == [0.002, 0.93, 4]
    assert found.budget == 7 and [each.kind for each in found.dimensions] == ["loguniform", "uniform", "choice"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gamma: {uniform: [0.99, 0.9]}", "Put the lower end first"),
        ("gamma: {uniform: [0.9]}", "has two numbers"),
        ("gamma: {uniform: [a, b]}", "has two numbers"),
        ("gamma: {uniform: [0, .inf]}", "has two numbers"),
        ("gamma: {uniform: [0.9, 1], log: true}", "stands alone"),
        ("gamma: {loguniform: [0, 1]}", "Start above 0"),
        ("gamma: {uniform: [0.9, 2]}", "at most 1"),
        ("gamma: {choice: []}", "lists its values"),
        ("gamma: {choice: [0.9, high]}", "must be a number"),
        ("num_epochs: {uniform: [1.5, 3]}", "whole number"),
        ("gamma: {choice: [0.9]}\nrollout: {grid_search: [8]}", "cannot hold a grid"),
        ("gamma: {choice: [0.9]}\nvariants: {a: , b: }", "several variants"),
        ("gamma: 0.9", "nothing is left to search"),
    ],
)
def test_a_bad_range_gets_one_message(text, message):
    with pytest.raises(SettingsError, match=message):
        space(f"trials: 2\n{text}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{TOY}gamma: {{uniform: [0.9, 1]}}", "Write `trials: 20`"),
        (f"{TOY}trials: 2\nepsilon_final: {{uniform: [0, 0.1]}}", "epsilon_final"),
        (f"{SMALL}trials: 2\nenv: {{choice: [toy_discrete, toy_memory]}}", "would differ in env"),
        (f"{SMALL}trials: 2\nenv: toy_discrete\ntrain_for_steps: {{choice: [1K, 2K]}}", "differ in train_for_steps"),
    ],
)
def test_a_search_that_could_not_work_does_not_start(text, message, capsys):
    write(text)
    assert in_process("sweep", "search.yaml") == 2
    assert message in capsys.readouterr().err and not Path("train_dir").exists()


def test_without_optuna_the_message_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    write(f"{TOY}trials: 2\ngamma: {{uniform: [0.9, 1]}}")
    assert in_process("sweep", "search.yaml") == 2 and "extra `search`" in capsys.readouterr().err


def test_the_sampler_closes_in_on_the_best_and_finds_what_matters():
    study = Study([Dimension(("rate",), "loguniform", [1e-6, 1]), Dimension(("idle",), "uniform", [0, 1])])
    trials = []
    for seed in range(40):
        point = study.propose(trials, seed)
        trials.append(SearchTrial("", point, point, "finished", score=-abs(math.log10(point["rate"]) + 5)))
    assert fmean(trial.score for trial in trials[-10:]) > -1  # random draws average -2.2
    importance = study.importance(sorted(trials, key=SearchTrial.merit, reverse=True))
    assert importance["rate"] > importance["idle"] and sum(importance.values()) == pytest.approx(1)


def test_the_first_points_cover_each_range_evenly():
    kinds = {"a": ("uniform", [0, 16]), "b": ("loguniform", [1, 2**16]), "c": ("uniform", [1, 4], True)}
    study = Study([Dimension((name,), *kind) for name, kind in (kinds | {"d": ("choice", ["x", "y"])}).items()])
    a, b, c, d = zip(*(study.opening(index).values() for index in range(8)), strict=True)
    assert sorted(a) == [*range(1, 16, 2)] and sorted(b) == pytest.approx([2**x for x in sorted(a)], rel=0.01)
    assert sorted(c) == [1, 1, 2, 2, 3, 3, 4, 4] and sorted(d) == [0] * 4 + [1] * 4
    assert list(a) != [round(math.log2(x)) for x in b] and study.opening(8) == {}


def test_a_trial_is_pruned_against_the_others_at_the_same_stage():
    study = Study([Dimension(("x",), "uniform", [0, 1])])
    done = [SearchTrial("", {"x": 0}, {}, "finished", [a, 10 * a, 100 * a], 100 * a) for a in (1, 2, 3)]

    def pruned(curve, others=done):
        return study.should_prune(others, replace(done[0], state="running", curve=curve), warmup=2)

    assert pruned([5, 19]) and pruned([None, 19]) and not pruned([0, 21])
    assert not pruned([0]) and not pruned([0, 0], done[:2])


def test_an_interrupted_search_resumes_its_trials_and_its_best_settings_train(capsys):
    write(f"{SMALL}env: toy_discrete\ntrain_for_steps: 4K\ntrials: 2\ngamma: {{uniform: [0.9, 1]}}")
    process = subprocess.Popen([sys.executable, "-m", "asyncrl.sweep", "search.yaml", "--parallel=1"])
    log = FOLDER / "trial_000,seed=0/train.log"
    wait_until(lambda: process.poll() is not None or (log.exists() and "First update" in log.read_text()))
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    [started] = read_search(FOLDER).trials
    assert (started.state, started.values) == ("running", {"gamma": 0.99})  # the default comes first

    assert in_process("sweep", "search.yaml", "--learning_rate=0.1") == 2
    assert "was started with learning_rate: its default" in capsys.readouterr().err
    assert in_process("sweep", "search.yaml", "--best_seeds=2") == 0
    record = read_search(FOLDER)
    assert record.trials[0].seeds == record.finished()[0].seeds == 2
    assert "Resuming" in log.read_text() and record.trials[0].values == started.values
    for trial in record.trials:
        runs = [FOLDER / f"{trial.name},seed={seed}" for seed in range(trial.seeds)]
        assert trial.state == "finished"
        assert trial.score == fmean(read_json(run / "summary.json")["score_mean"] for run in runs)
        assert {read_json(run / "config.json")["gamma"] for run in runs} == {trial.values["gamma"]}
    best = max(record.trials, key=lambda trial: trial.score)
    config = read_json(asyncrl.run(FOLDER / "best.yaml", train_for_steps=32).run_dir / "config.json")
    assert (config["gamma"], config["batch_size"]) == (best.values["gamma"], 32)
    capsys.readouterr()
    assert in_process("sweep", "search.yaml") == 0 and "Started" not in capsys.readouterr().out


@pytest.mark.full
def test_trials_that_lag_are_pruned_and_the_report_shows_the_best():
    Path("paying.py").write_text(PAYING)
    kwargs = "{pay: {uniform: [0, 1]}, label: {choice: ['<b>', plain]}}"
    write(f"{SMALL}env: paying.py:Paying\ntrain_for_steps: 3K\ntrials: 10\nenv_kwargs: {kwargs}")
    assert in_process("sweep", "search.yaml") == 0
    record = read_search(FOLDER)
    pruned = [trial for trial in record.trials if trial.state == "pruned"]
    assert pruned and all(750 <= trial.steps < 3000 for trial in pruned) and len(record.trials) == 10
    assert record.finished()[0].values["env_kwargs.pay"] == max(x.values["env_kwargs.pay"] for x in record.trials)
    assert in_process("report", FOLDER) == 0
    page = Path("report.html").read_text()
    assert "Which settings mattered" in page and "&lt;b&gt;" in page and "<b>" not in page
    assert page.index(record.finished()[0].name) < page.index(pruned[0].name)


@pytest.mark.full
def test_a_trial_that_was_lucky_on_one_seed_does_not_become_the_best():
    Path("lucky.py").write_text(LUCKY)
    kwargs = "{steady: {choice: [true, false]}}"
    write(f"{SMALL}env: lucky.py:Lucky\ntrain_for_steps: 200\ntrials: 2\nenv_kwargs: {kwargs}")
    assert in_process("sweep", "search.yaml", "--best_seeds=3") == 0
    steady, lucky = read_search(FOLDER).finished()
    assert "steady: true" in (FOLDER / "best.yaml").read_text() and steady.seeds == lucky.seeds == 3
    assert read_json(FOLDER / f"{lucky.name},seed=0/summary.json")["score_mean"] > steady.score > lucky.score


@pytest.mark.full
def test_a_failed_trial_stops_no_other_and_choices_are_tried_once_each(capsys):
    write(f"{SMALL}env: '{USER_ENVS}:Faulty'\ntrain_for_steps: 200\ntrials: 5\nenv_kwargs: {{at: {{choice: [6, -1]}}}}")
    assert in_process("sweep", "search.yaml") == 0
    assert {x.values["env_kwargs.at"]: x.state for x in read_search(FOLDER).trials} == {6: "failed", -1: "finished"}
    assert "the search ends at 2 trials" in (output := capsys.readouterr().out) and "the simulator blew up" in output
    assert in_process("sweep", "search.yaml") == 0
    assert (output := capsys.readouterr().out).count("Started") == 1 and "1 failed" in output


@pytest.mark.full
def test_a_search_runs_on_a_ray_cluster():
    write(f"{TOY}trials: 3\ngamma: {{uniform: [0.9, 1]}}")
    line = [sys.executable, "-m", "asyncrl.sweep", "search.yaml", "--executor=ray", "--cores_per_trial=1"]
    line += ["--best_seeds=2"]
    subprocess.run([*on_loopback_alone(), *line], env=os.environ | {"RAY_ADDRESS": "local"}, check=True, timeout=240)
    assert [trial.state for trial in read_search(FOLDER).trials] == ["finished"] * 3 and (FOLDER / "best.yaml").exists()
