"""Well-known suites by their bare ids, and text in observations."""

import json
import subprocess
import sys

import gymnasium
import pytest
from gymnasium.spaces import Dict, Discrete, Text
from helpers import PROCESSES, QUICK

import asyncrl
from asyncrl.envs.probe import probe
from asyncrl.envs.registry import find_env_spec
from asyncrl.envs.suites import SUITES, suite_of

IDS = [
    "MiniGrid-DoorKey-5x5-v0",
    "MinAtar/Breakout-v1",
    "popgym-RepeatPreviousEasy-v0",
    "highway-fast-v0",
    "dm_control/cartpole-balance-v0",
]


class Chatty(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, only_text=False):
        entries = {"hint": Text(9), "notes": Dict(a=Text(9))}
        self.observation_space = Dict(entries if only_text else entries | {"room": Dict(name=Text(9), n=Discrete(3))})

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def test_text_is_left_out_at_any_depth_unless_it_is_asked_for_or_all_there_is():
    found = probe(find_env_spec(Chatty, {}), trial=True)
    assert [leaf.name for leaf in found.spaces.obs_leaves] == ["obs['room']['n']"]
    assert found.left_out == ("obs['hint']", "obs['notes']", "obs['room']['name']")
    for kwargs, settings in (({"only_text": True}, {}), ({}, {"obs_keys": ("hint", "room.n")})):
        with pytest.raises(asyncrl.SettingsError, match=r"obs\['hint'\] has the space Text"):
            probe(find_env_spec(Chatty, kwargs, settings))


@pytest.mark.parametrize(("env_id", "suite"), list(zip(IDS, SUITES, strict=True)), ids=IDS)
def test_a_suite_that_is_not_installed_names_its_package(env_id, suite, monkeypatch):
    monkeypatch.setitem(sys.modules, suite.modules[0].partition(".")[0], None)
    monkeypatch.delitem(gymnasium.registry, env_id, raising=False)
    with pytest.raises(asyncrl.SettingsError, match=f"not installed. Run: pip install {suite.requirements}$"):
        asyncrl.make_env(env_id)


def test_a_typo_in_a_suites_id_gets_the_nearest_one():
    with pytest.raises(asyncrl.SettingsError, match="Did you mean MiniGrid-DoorKey-5x5-v0"):
        asyncrl.make_env("MiniGrid-DorKey-5x5-v0")


def test_minigrid_trains_bare_and_says_that_the_mission_is_left_out():
    run = asyncrl.run(**QUICK, env=IDS[0], train_for_steps=128).run_dir
    assert "Leaving out obs['mission']" in (run / "train.log").read_text()
    assert asyncrl.evaluate_run(run, episodes=1, max_episode_steps=5)["frames"] == 5


@pytest.mark.full
@pytest.mark.parametrize("env_id", IDS)
def test_a_suite_trains_in_processes_and_its_run_opens_in_a_new_one(env_id):
    for module in suite_of(env_id).modules:
        pytest.importorskip(module)
    run = asyncrl.run(**QUICK | PROCESSES | {"serial_mode": False}, env=env_id, train_for_steps=64).run_dir
    command = [sys.executable, "-m", "asyncrl.evaluate", run, "--episodes=1", "--max_episode_steps=5"]
    assert env_id in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("setting", ["env_kwargs", "eval_env_kwargs"])
def test_a_run_whose_keywords_a_suite_would_import_opens_only_if_its_env_is_named(setting):
    run = asyncrl.run(**QUICK, env="toy_discrete", experiment="run", train_for_steps=64).run_dir
    changes = {"env": "highway-fast-v0", setting: {"config": {"other_vehicles_type": "this.Zen"}}}
    (run / "config.json").write_text(json.dumps(json.loads((run / "config.json").read_text()) | changes))
    for opening in (lambda: asyncrl.make_env(run), lambda: asyncrl.run(experiment="run", train_for_steps=128)):
        with pytest.raises(asyncrl.SettingsError, match="runs only if you name it"):
            opening()
