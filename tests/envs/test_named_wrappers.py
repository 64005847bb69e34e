"""`--env_wrappers` and `--eval_env_kwargs`."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import PROCESSES, QUICK, ROOT, in_process, plan_run
from user_games import Echo

import asyncrl

STACKED = [{"FrameStackObservation": {"stack_size": 3}}, "FlattenObservation", {"TimeLimit": {"max_episode_steps": 5}}]
CARTPOLE = QUICK | {"env": "CartPole-v1", "experiment": "wrapped"}
TENSOR_ENV = f"{ROOT}/examples/tensor_env.py:CartPoles"
BONUS = """
import pathlib, gymnasium
pathlib.Path(__file__).with_name("imported").touch()

class Bonus(gymnasium.RewardWrapper):
    def __init__(self, env, size):
        super().__init__(env)
        self.size = size

    def reward(self, reward):
        return reward + self.size
"""


class Levels(gymnasium.Env):
    """One step, which pays the level's number. Only action 1 is legal."""

    action_space = Discrete(2)

    def __init__(self, level=0, bonus=0, size=1):
        self.pay, self.obs = level + bonus, {"x": np.zeros(size, np.float32), "action_mask": np.int8([0, 1])}
        self.observation_space = Dict(x=Box(0, 1, (size,)), action_mask=MultiBinary(2))

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        assert action == 1
        return self.obs, self.pay, True, False, {}


def test_gymnasiums_wrappers_are_rebuilt_unasked_and_changing_them_changes_the_task():
    settings = CARTPOLE | {"algo": "dqn", "replay_start": 32, "replay_ratio": 1}
    first = asyncrl.run(**settings, env_wrappers=STACKED, train_for_steps=100)
    run, log = first.run_dir, first.run_dir / "train.log"
    assert first.summary["score_mean"] == 5
    assert asyncrl.make_env(run).observation_space.shape == (12,)
    assert asyncrl.evaluate_run(run, episodes=2)["scores"] == [5, 5]
    asyncrl.run(**settings, train_for_steps=200)
    assert "Restored the replay" in log.read_text() and "changes the task" not in log.read_text()
    shorter = [*STACKED[:2], {"TimeLimit": {"max_episode_steps": 3}}]
    assert asyncrl.run(**settings, env_wrappers=shorter, train_for_steps=300).summary["score_mean"] == 3
    assert "A different env_wrappers changes the task" in log.read_text()
    assert "does not fit this run's env_wrappers" in log.read_text()


@pytest.mark.parametrize("placement", [{}, pytest.param(PROCESSES | {"serial_mode": False}, marks=pytest.mark.full)])
def test_a_custom_wrapper_works_when_it_is_named(placement, tmp_path):
    (path := tmp_path / "bonus.py").write_text(BONUS)
    wrappers = [{f"{path}:Bonus": {"size": 1}}, STACKED[2]]
    result = asyncrl.run(**CARTPOLE | placement, env_wrappers=wrappers, train_for_steps=100)
    assert result.summary["score_mean"] == 10
    assert asyncrl.evaluate_run(result.run_dir, env_wrappers=wrappers, episodes=1)["mean"] == 10
    assert asyncrl.make_env(result.run_dir, env_wrappers=wrappers).get_wrapper_attr("size") == 1


@pytest.mark.parametrize("name", ["{}:Bonus", "RecordEpisodeStatistics"])
def test_opening_a_run_never_imports_or_builds_another_wrapper(name, tmp_path, capsys):
    run = asyncrl.run(**CARTPOLE, train_for_steps=32).run_dir
    (path := tmp_path / "unwanted.py").write_text(BONUS)
    wrappers = [name.format(path)]
    for checkpoint in run.rglob("*.pt"):
        saved = torch.load(checkpoint)
        saved["config"]["env_wrappers"] = wrappers
        torch.save(saved, checkpoint)
    (run / "config.json").write_text(
        json.dumps(json.loads((run / "config.json").read_text()) | {"env_wrappers": wrappers})
    )
    for command in (["evaluate", run], ["enjoy", run], ["train", "--experiment=wrapped", "--train_for_steps=99"]):
        assert in_process(*command) == 2
        assert f"add --env_wrappers '{json.dumps(wrappers)}'" in capsys.readouterr().err
    with pytest.raises(asyncrl.SettingsError, match="custom code"):
        asyncrl.make_env(run)
    assert not (tmp_path / "imported").exists()


def test_json_gives_wrappers_their_tuples_arrays_and_dtypes():
    wrappers = [
        {"RescaleObservation": {"min_obs": [0, 0, 0], "max_obs": [1, 2, 3]}},
        {"ReshapeObservation": {"shape": [3, 1]}},
        {"DtypeObservation": {"dtype": "float64"}},
    ]
    env = asyncrl.make_env("Pendulum-v1", env_wrappers=json.dumps(wrappers))
    assert env.observation_space.high.tolist() == [[1], [2], [3]]
    assert env.reset(seed=0)[0].dtype == np.float64


def test_wrappers_turn_off_the_native_env_and_count_their_frame_skip():
    plan = plan_run(env="CartPole-v1", env_wrappers=[{"MaxAndSkipObservation": {"skip": 3}}])
    assert (plan.config.native_vector_env, plan.env_spec.frame_skip) == (False, 3)


def test_a_mask_outlasts_flattening():
    result = asyncrl.run(**QUICK, env=Levels, env_wrappers=["FlattenObservation"], train_for_steps=64)
    assert not result.summary["restarts"]


@pytest.mark.parametrize(
    ("wrappers", "settings", "message"),
    [
        ("FlattenObservation", {}, "must be a JSON list"),
        ([{"TimeLimit": 5}], {}, "must be a JSON list"),
        ([{"ClipAction": {}, "ClipReward": {}}], {}, "must be a JSON list"),
        (["FlatenObservation"], {}, "Did you mean FlattenObservation"),
        (["no_such_module:Wrapper"], {}, "There is no module"),
        ([{"FrameStackObservation": {"size": 2}}], {}, "do not fit FrameStackObservation.*It takes stack_size"),
        ([{"ReshapeObservation": {"shape": [5]}}], {}, "ReshapeObservation cannot wrap CartPole-v1"),
        (["ClipAction"], {}, r"ClipAction cannot wrap.*Discrete\(2\)"),
        (["builtins:str"], {}, "returned a str"),
        (STACKED, {"native_vector_env": True}, "no native vector env that takes --env_wrappers"),
        (STACKED, {"env": "atari_pong"}, "Use the --atari_ settings"),
        (STACKED, {"env": Echo}, "is a parallel env"),
        (STACKED, {"env": lambda: gymnasium.make_vec("CartPole-v1", 2)}, "is a vector env"),
        (STACKED, {"env": TENSOR_ENV}, "is a tensor env"),
        (STACKED[:1], {"env": Levels}, "action_mask has 6 entries.*Check --env_wrappers"),
    ],
)
def test_a_wrong_wrapper_is_refused(wrappers, settings, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        plan_run(**{"env": "CartPole-v1", "env_wrappers": wrappers} | settings)


def test_evaluation_plays_the_held_out_levels():
    held_out = {"env_kwargs": {"level": 1, "bonus": 10}, "eval_env_kwargs": {"level": 2}, "eval_every_steps": 64}
    result = asyncrl.run(**QUICK, **held_out, env=Levels, train_for_steps=64)
    assert (result.summary["score_mean"], result.summary["eval_score_mean"]) == (11, 12)
    for given, score in (({}, 12), ({"eval_env_kwargs": {}}, 11), ({"eval_env_kwargs": {"bonus": 0}}, 1)):
        assert asyncrl.evaluate_run(result.run_dir, env=Levels, episodes=1, **given)["mean"] == score


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_every_steps": "auto", "eval_env_kwargs": {"level": 1}}, "no use for --eval_env_kwargs"),
        ({"eval_env_kwargs": {"levle": 1}}, "--eval_env_kwargs do not fit"),
        ({"eval_env_kwargs": {"size": 2}}, "--eval_env_kwargs does not fit the policy"),
        ({"env": Echo, "eval_env_kwargs": {"signs": [3, 3, 3]}}, "changes the env's agents"),
        ({"env": TENSOR_ENV, "eval_env_kwargs": {"level": 1}}, "tensor env, which is built once"),
    ],
)
def test_wrong_eval_env_kwargs_are_refused(settings, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        plan_run(**{"env": Levels, "eval_every_steps": 100} | settings)
