"""The commands, as a user types them."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, USER_ENVS, command, flags, read_video

import asyncrl
from asyncrl.envs.registry import built_in_envs
from asyncrl.experiments.bench.stage_costs import stage_costs
from asyncrl.experiments.bench.timing import endless_plan

NO_DISPLAY = {k: v for k, v in os.environ.items() if k not in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("a user's runs"), {}

    def run_of(env):
        if env not in made:
            made[env] = asyncrl.run(**QUICK, env=env, train_dir=folder, train_for_steps=64).run_dir
        return made[env]

    return run_of


def assert_refused(result, message):
    assert result.returncode == 2, result.stderr
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "Name an env"),
        ("train --env doom_batle", "Did you mean doom_battle?"),
        ("train --env CartPole-v1 --learning_rat 1", "Did you mean --learning_rate?"),
        ("train --env CartPole-v1 --device cuda:99", "Use --device=auto"),
        ("train --env doom_battle --num_envs 1M", "lower --num_envs"),
        (f"train --env '{USER_ENVS}:text_observations'", "obs['words']"),
        ("train --config missing.yaml", "missing.yaml"),
        ("train --env Pendulum-v1 --exploration_loss symmetric_kl", "needs discrete actions"),
        ("train doom_battle", "Unexpected 'doom_battle'"),
        ("evaluate", "Name a run's folder"),
        ("evaluate nowhere --json", "There is no run at nowhere"),
        ("enjoy . --video out.mp4", "has no checkpoint"),
        ("bench --env CartPole-v1 --seconds 0", "must be at least"),
    ],
)
def test_bad_input_gets_one_message_and_creates_nothing(line, message):
    assert_refused(command(*shlex.split(line)), message)
    assert not list(Path().iterdir())


def test_an_env_that_cannot_be_built_is_a_failure_with_its_traceback():
    result = command("train", "--env", f"{USER_ENVS}:fails_at_once")
    assert result.returncode == 1
    assert "OSError: no licence at all" in result.stderr


def test_list_and_help_name_everything_without_importing_torch():
    listed = command("list", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert all(name in listed.stdout for name in (*built_in_envs(), "appo", "reference", "benchmark"))
    helped = command("train", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--appo_form impact|clipped" in helped.stdout
    assert "asyncrl.cli" in helped.stderr and "torch" not in listed.stderr + helped.stderr


def test_output_is_plain_lines_in_a_pipe_and_a_live_panel_in_a_terminal():
    arguments = flags(**QUICK, env="toy_discrete", experiment="[red]x[/]", train_for_seconds=1.5)
    plain = command("train", *arguments, "--experiment_summaries_interval=0.5")
    assert (plain.returncode, plain.stderr) == (0, "")
    assert plain.stdout.count(" fps ") >= 2 and "\x1b" not in plain.stdout

    master, slave = pty.openpty()
    line = [sys.executable, "-m", "asyncrl.train", *arguments, "--restart_behavior=overwrite"]
    with subprocess.Popen(line, stdout=slave, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}) as process:
        os.close(slave)
        shown = b""
        with open(master, "rb", buffering=0) as terminal, pytest.raises(OSError):  # noqa: PTH123
            while True:
                shown += terminal.read(4096)
    assert process.returncode == 0
    for label in ("left", "FPS", "score", "value loss", "explained var", "policy lag", "busy", "train_dir/[red]x[/]"):
        assert label in shown.decode()
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l") >= 0  # the cursor is back


def test_evaluate_needs_a_users_env_named_and_prints_only_json(runs):
    run = runs(f"{USER_ENVS}:Chatty")
    refused = command("evaluate", run, "--json", "--episodes", 4)
    assert_refused(refused, "If you trust it")
    _, *suggested = shlex.split(refused.stderr.splitlines()[-1])
    result = command(*suggested)
    expected = {"episodes": 4, "scores": [3] * 4, "mean": 3, "median": 3, "stdev": 0, "min": 3, "max": 3, "capped": 0}
    assert json.loads(result.stdout).items() >= expected.items()
    assert "from C" in result.stderr


def test_evaluate_repeats_from_its_seed_in_a_new_process(runs):
    run = runs("CartPole-v1")
    scores = json.loads(command("evaluate", run, "--json", "--seed", 3, "--checkpoint", "best").stdout)["scores"]
    assert scores == asyncrl.evaluate_run(run, seed=3, checkpoint="best")["scores"]
    assert scores != asyncrl.evaluate_run(run, seed=4, checkpoint="best")["scores"]


@pytest.mark.full
def test_enjoy_records_doom_at_full_size_playing_the_game_that_evaluate_scores(runs):
    run = runs("doom_battle")
    result = command("enjoy", run, "--video", "clips/it's 100%: a.mp4", "--max_episode_steps", 60, env=NO_DISPLAY)
    assert result.returncode == 0, result.stderr
    score = asyncrl.evaluate_run(run, episodes=1, max_episode_steps=60)["mean"]
    assert f"score {score:g} in 60 steps" in result.stdout
    frames, size = read_video("clips/it's 100%: a.mp4")
    assert (len(frames), size) == (1 + 4 * 60, (640, 480))
    assert np.abs(frames[0].astype(int) - frames[-1]).mean() > 2
    assert len(list(Path("clips").iterdir())) == 1


def test_enjoy_records_a_gif(runs):
    assert command("enjoy", runs("CartPole-v1"), "--video", "out.gif", "--episodes", 2, env=NO_DISPLAY).returncode == 0
    frames, size = read_video("out.gif")
    assert size == (600, 400)
    assert len(frames) > 5 and (frames[0] != frames[4]).any()


def test_enjoy_plays_in_a_window(runs):
    result = command("enjoy", runs("CartPole-v1"), "--episodes", 2, env=os.environ | {"SDL_VIDEODRIVER": "dummy"})
    assert result.returncode == 0, result.stderr
    assert "Episode 2: score" in result.stdout


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("CartPole-v1", [], "--video out.mp4"),
        ("CartPole-v1", ["--video", "old.avi"], "must end in .mp4 or .gif"),
        ("CartPole-v1", ["--video", "old.mp4", "--env", "Pendulum-v1"], "does not fit this policy"),
        ("toy_discrete", ["--video", "old.mp4"], "cannot render"),
    ],
)
def test_enjoy_says_why_it_cannot_and_keeps_an_earlier_video(runs, env, arguments, message):
    Path("old.mp4").write_text("kept")
    assert_refused(command("enjoy", runs(env), *arguments, env=NO_DISPLAY), message)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"old.mp4": "kept"}


@pytest.mark.full
def test_bench_finds_a_slow_env_and_keeps_no_files():
    settings = {"env": f"{USER_ENVS}:Slow", "num_workers": 1, "num_envs": 2, "rollout": 4, "batch_size": 8}
    result = command("bench", *flags(**settings, num_epochs=1, seconds=0.5, device="cpu"), "--json")
    measured = json.loads(result.stdout)
    assert measured["bottleneck"] == "env"
    # A step sleeps for 50 ms, so one worker cannot pass 20 a second, except that frames are counted in bursts.
    assert all(0 < measured[name] < 40 for name in ("env_fps", "sample_fps", "train_fps"))
    assert measured["ceiling_fps"] > 0
    assert measured["microseconds_per_step"]["env"] >= 50_000
    assert not list(Path().iterdir())


@pytest.mark.full
def test_tuning_gives_a_sleeping_env_more_workers_and_keeps_what_was_given():
    settings = {"env": f"{USER_ENVS}:Slow", "num_envs": 8, "rollout": 2, "batch_size": 16, "num_epochs": 1}
    settings |= {"inference": "local", "device": "cpu", "learner_threads": 1, "set_workers_cpu_affinity": False}
    cores = sorted(os.sched_getaffinity(0))[:2]
    arguments = *flags(**settings, tune_seconds=30), "--tune", "--json"
    found = json.loads(command("bench", *arguments, preexec_fn=lambda: os.sched_setaffinity(0, cores)).stdout)
    assert list(found["settings"]) == ["num_workers"] and found["settings"]["num_workers"] > len(cores)
    assert shlex.split(found["command"]) == ["asyncrl", "train", *flags(**settings, **found["settings"])]


@pytest.mark.parametrize("algo", ["appo", "ppo", "a2c", "a3c", "pqn", "dqn", "r2d2"])
def test_every_stage_of_every_family_can_be_timed_alone(algo):
    plan = endless_plan({"algo": algo, "env": "toy_discrete", "num_envs": 4, "device": "cpu"})
    costs = stage_costs(plan, 0.01)
    assert list(costs) == ["env", "inference", "learner"] and min(costs.values()).seconds > 0
    assert costs["inference"].batch in (plan.config.num_envs_per_worker, 4, 8)
