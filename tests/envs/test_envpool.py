"""`--env envpool:Id`, with the real package."""

import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from helpers import PROCESSES, QUICK, in_process, load, read_video

import asyncrl
from asyncrl.core.trajectory import empty_timestep, step_fields
from asyncrl.envs import envpool_tasks
from asyncrl.envs.batch.factory import make_env_batch
from asyncrl.envs.probe import probe
from asyncrl.envs.registry import find_env_spec

CARTPOLE = "envpool:CartPole-v1"


def collect(name, steps, action=0, indices=range(2), **kwargs):
    """Each field of a trajectory, as [steps, envs], when every env repeats one action."""
    spec = find_env_spec(name, kwargs)
    spaces = probe(spec).spaces
    batch = make_env_batch(spec, spaces, indices, 0, pytest.fail)
    timesteps = [empty_timestep(step_fields(spaces), len(indices)) for _ in range(steps + 1)]
    batch.reset(timesteps[0])
    for t in range(steps):
        timesteps[t]["action"][:] = action
        batch.step(timesteps[t], timesteps[t + 1])
    batch.close()
    return {field: np.stack([timestep[field] for timestep in timesteps[:-1]]) for field in timesteps[0]}


def test_a_time_limit_is_no_termination_and_the_reset_step_is_invalid():
    limited = collect(CARTPOLE, 8, max_episode_steps=3)
    assert limited["valid"][:, 0].tolist() == [True, True, True, False] * 2
    assert limited["first"][:, 0].tolist() == [True, False, False, False] * 2
    assert limited["episode_score"][[2, 6]].tolist() == [[3, 3], [3, 3]]
    assert not limited["terminated"].any()
    fallen = {field: values[:, 0] for field, values in collect(CARTPOLE, 15).items()}
    [end] = np.flatnonzero(fallen["terminated"])
    assert np.flatnonzero(~fallen["valid"]).tolist() == [end + 1]
    assert fallen["episode_score"][end] == end + 1


def test_every_env_of_every_worker_has_its_own_seed():
    starts = [collect(CARTPOLE, 1, indices=indices)["obs"][0] for indices in (range(4), range(4, 8))]
    assert len(np.unique(np.concatenate(starts), axis=0)) == 8


def test_a_seed_reproduces_a_serial_run():
    runs = [asyncrl.run(**QUICK | {"seed": seed}, env=CARTPOLE, train_for_steps=128).run_dir for seed in (1, 1, 2)]
    first, again, other = (load(run)["model"] for run in runs)
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first["action_head.weight"], other["action_head.weight"])


def test_a_pool_has_as_many_threads_however_wide_and_ends_them():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    spec, counts = find_env_spec(CARTPOLE, {}), []
    for width in (1, 16):
        envs, before = spec.native(width), threads()
        envs.reset(seed=0)
        envs.reset(seed=1)
        counts.append(len(threads() - before))
        envs.close()
        assert threads() <= before
    assert counts[0] == counts[1] > 0


def test_a_run_resumes_and_opens_without_naming_its_env(capsys):
    settings = QUICK | {"env": CARTPOLE, "env_kwargs": {"max_episode_steps": 3}, "experiment": "run"}
    run = asyncrl.run(**settings, train_for_steps=64).run_dir
    assert load(run)["config"]["native_vector_env"]
    assert asyncrl.run(experiment="run", train_for_steps=128).summary["score_mean"] == 3
    result = asyncrl.evaluate_run(run, episodes=3)
    assert (result["scores"], result["distinct"]) == ([3, 3, 3], 3)
    assert in_process("enjoy", run, "--video", "run.mp4") == 0
    assert read_video("run.mp4")[1] == (600, 400)
    with asyncrl.make_env(run) as env:
        np.testing.assert_equal(env.reset(seed=1)[0], env.reset(seed=1)[0])
        with pytest.raises(ValueError, match=r"has the actions Discrete\(2\)"):
            env.step(2)


@pytest.mark.parametrize(
    "settings",
    [
        QUICK | {"env": "envpool:MiniGrid-Empty-5x5-v0"},
        QUICK | {"env": "envpool:HalfCheetah-v4", "native_vector_env": False},
        pytest.param(PROCESSES | {"env": "envpool:FetchReach-v4", "inference": "central"}, marks=pytest.mark.full),
        pytest.param(
            PROCESSES | {"env": "envpool:Snake-v1", "eval_every_steps": 64, "eval_max_episode_steps": 20},
            marks=pytest.mark.full,
        ),
    ],
    ids=lambda settings: settings["env"],
)
def test_dict_observations_and_box_actions_train(settings):
    summary = asyncrl.run(**settings, train_for_steps=128).summary
    assert summary["updates"] > 0
    assert (summary["frames"], summary["restarts"]) == (summary["steps"], 0)


@pytest.mark.full
def test_atari_scores_are_raw_whole_games_even_if_training_clips_and_ends_at_a_lost_life():
    name, fire = "envpool:SpaceInvaders-v5", 1
    raw = collect(name, 800, fire, range(1))
    shaped = collect(name, 800, fire, range(1), reward_clip=True, episodic_life=True)
    end = np.flatnonzero(raw["episode_length"])[0]
    assert shaped["episode_score"][end] == raw["episode_score"][end] == raw["reward"][: end + 1].sum()
    assert raw["reward"].max() > shaped["reward"].max() == 1
    assert (raw["terminated"][: end + 1].sum(), shaped["terminated"][: end + 1].sum()) == (1, 3)
    assert find_env_spec(name, {}).frame_skip == 4


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("CartPol-v1", "{}", "Did you mean envpool:CartPole-v1?"),
        ("CartPole-v1", '{"max_episode_step": 5}', "Did you mean max_episode_steps?"),
        ("CartPole-v1", '{"max_episode_steps": "5"}', "wrong type. The defaults are {'max_episode_steps': 500}"),
        ("CartPole-v1", '{"from_pixels": true}', "only supported for MuJoCo"),
        ("CartPole-v1", '{"num_envs": 5}', "Use --num_envs"),
        ("MiniGrid-Empty-5x5-v0", '{"size": 1}', "Check failed: InBounds"),  # this aborts EnvPool's process
        ("TicTacToe-v1", "{}", "several players"),
        ("D1Basic-v1", "{}", "built-in doom_ envs"),
    ],
)
def test_bad_input_gets_one_message(task, kwargs, message, capsys):
    assert in_process("train", "--env", f"envpool:{task}", "--env_kwargs", kwargs) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_task_that_cannot_render_says_so(capsys):
    run = asyncrl.run(**QUICK, env="envpool:FrozenLake-v1", train_for_steps=32).run_dir
    assert in_process("enjoy", run, "--video", "run.mp4") == 2
    assert "cannot render here" in capsys.readouterr().err


def test_a_missing_package_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "envpool", None)
    envpool_tasks._import_envpool.cache_clear()
    assert in_process("train", "--env", CARTPOLE) == 2
    assert "pip install '.[envpool]'" in capsys.readouterr().err


def test_envpool_is_imported_only_for_its_tasks_and_leaves_the_environment_alone():
    program = """
import os, sys
from asyncrl.envs.registry import find_env_spec
find_env_spec("CartPole-v1", {}).make()
assert "envpool" not in sys.modules
before = dict(os.environ)
find_env_spec("envpool:CartPole-v1", {}).make().reset()
assert os.environ == before
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
