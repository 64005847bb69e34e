"""Users' vector envs, chosen observations and info, and awkward simulators."""

import re
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import QUICK, USER_ENVS, load, read_lines
from test_envs import of_env, roll_out
from user_envs import Counter, Faulty, Forever, Masked, Nested, Telling

import asyncrl

MODES = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)


def vector(mode, *factories):
    return lambda: SyncVectorEnv(factories, autoreset_mode=mode)


def test_next_step_autoreset_gives_a_final_timestep_that_is_no_step():
    env = vector(AutoresetMode.NEXT_STEP, partial(Counter, 2), partial(Counter, 3, truncate=True))
    x, _ = roll_out(env, 5, width=2)
    assert of_env(x, "obs", 0) == [[1, 0], [1, 1], [1, 2], [2, 0], [2, 1]]
    assert x["valid"].T.tolist() == [[1, 1, 0, 1, 1], [1, 1, 1, 0, 1]]
    assert x["first"].T.tolist() == [[1, 0, 0, 1, 0], [1, 0, 0, 0, 1]]
    assert x["terminated"].T.tolist() == [[0, 1, 0, 0, 1], [0] * 5]
    assert x["episode_length"].T.tolist() == [[0, 2, 0, 0, 2], [0, 0, 3, 0, 0]]
    assert of_env(x, "obs", 1)[3:] == [[1, 3], [2, 0]]


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED], ids=str)
def test_without_a_fake_step_the_others_wait_while_a_truncated_env_shows_its_final_observation(mode):
    x, _ = roll_out(vector(mode, partial(Counter, 2), partial(Counter, 3, truncate=True)), 5, width=2)
    assert of_env(x, "obs", 0) == [[1, 0], [1, 1], [2, 0], [2, 1], [2, 1]]
    assert of_env(x, "obs", 1) == [[1, 0], [1, 1], [1, 2], [1, 3], [2, 0]]
    assert x["valid"].T.tolist() == [[1, 1, 1, 0, 1]] * 2
    assert x["first"].T.tolist() == [[1, 0, 1, 0, 0], [1, 0, 0, 0, 1]]
    assert x["terminated"].T.tolist() == [[0, 1, 0, 0, 1], [0] * 5]
    assert x["prev_reward"].T.tolist() == [[0, 1, 0, 1, 1], [0, 1, 1, 1, 0]]
    assert (x["episode_score"][2, 1], x["episode_length"][2, 1]) == (3, 3)


@MODES
def test_in_each_mode_the_value_under_a_time_limit_is_that_of_continuing(mode):
    settings = {"num_envs": 16, "batch_size": 128, "learning_rate": 3e-3, "gamma": 0.9, "train_for_steps": 12_000}
    result = asyncrl.run(**QUICK | settings, env=vector(mode, *[Forever] * 8))
    assert asyncrl.load_policy(result.run_dir).value(np.zeros(2)) == pytest.approx(10, abs=0.2)


@MODES
@pytest.mark.parametrize(("env", "score"), [(Masked, 3), (Nested, 5)])
def test_masks_and_nested_spaces_in_each_mode(mode, env, score):
    factory = vector(mode, env, env, lambda: gymnasium.wrappers.TimeLimit(env(), 9))
    result = asyncrl.run(**QUICK, env=factory, train_for_steps=200)
    assert (result.summary["score_mean"], result.summary["restarts"]) == (score, 0)
    assert asyncrl.evaluate_run(result.run_dir, env=factory, episodes=4)["scores"] == [score] * 4


@MODES
def test_evaluation_does_not_favour_a_vectors_short_episodes(mode):
    class PaidIfLong(Counter):
        def step(self, action):
            obs, _, terminated, *rest = super().step(action)
            return obs, float(terminated and self.length > 1), terminated, *rest

    factory = vector(mode, partial(PaidIfLong, 1), partial(PaidIfLong, 100))
    run_dir = asyncrl.run(**QUICK, env=factory, train_for_steps=32).run_dir
    assert asyncrl.evaluate_run(run_dir, env=factory, episodes=10)["mean"] == 0.5


def test_a_vector_env_with_processes_of_its_own_runs_in_workers():
    def factory():
        return AsyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 2)

    result = asyncrl.run(**QUICK | {"serial_mode": False}, env=factory, num_workers=2, train_for_steps=500)
    assert result.summary["episodes"] > 5 and result.summary["restarts"] == 0


@pytest.mark.parametrize("how", ["raise", "nan_obs", "inf_reward"])
def test_a_fault_rebuilds_only_the_vector_env_that_had_it(how, tmp_path):
    def factory(env_index):
        return SyncVectorEnv([Counter, partial(Faulty, env_index, how, marker=tmp_path / "once")])

    x, faults = roll_out(factory, 3, width=4)
    assert len(faults) == 1 and "envs 0 to 1" in faults[0]
    assert x["valid"].T.tolist() == [[1, 0, 1]] * 2 + [[1, 1, 1]] * 2
    assert x["first"][2].tolist() == [1, 1, 0, 0]
    assert np.isfinite(x["obs"]).all() and np.isfinite(x["reward"]).all()


def test_a_registered_native_vector_env_is_used_unless_turned_off():
    used = [
        load(asyncrl.run(**QUICK | settings, env="CartPole-v1", train_for_steps=32).run_dir)["config"]
        for settings in ({}, {"native_vector_env": False}, {"env_kwargs": {"max_episode_steps": 5}})
    ]
    assert [config["native_vector_env"] for config in used] == [True, False, False]
    with pytest.raises(asyncrl.SettingsError, match="no native vector env"):
        asyncrl.run(env="Pendulum-v1", native_vector_env=True)


@pytest.mark.parametrize("mode", [None, *AutoresetMode], ids=str)
def test_chosen_info_becomes_metrics_and_chosen_observations_the_input(mode, capsys):
    env = Telling if mode is None else vector(mode, Telling, Telling)
    keys = {"info_keys": "step, stats.early absent", "obs_keys": ["body.position"]}
    result = asyncrl.run(**QUICK, **keys, env=env, train_for_steps=100)
    last = read_lines(result.run_dir)[-1]
    assert (last["info/step"], last["info/stats.early"], last["info/absent"]) == (3, 7, None)
    assert "a number at 'absent'" in capsys.readouterr().out
    policy = asyncrl.load_policy(result.run_dir)
    assert list(policy.observation_space["body"]) == ["position"]
    assert policy.act(Telling().reset()[0])[0] in (0, 1)
    assert asyncrl.evaluate_run(result.run_dir, env=env, episodes=2)["mean"] == 3


def test_info_with_a_lock_and_a_huge_array_never_leaves_its_worker():
    settings = QUICK | {"serial_mode": False, "num_workers": 1, "num_envs": 1, "obs_keys": "body", "info_keys": "step"}
    assert asyncrl.run(**settings, env=f"{USER_ENVS}:Telling", train_for_steps=100).summary["info/step"] == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"obs_keys": "words"}, r"obs\['words'\] has the space Text"),
        ({"obs_keys": "body.positon"}, "Did you mean position"),
        ({"obs_keys": "body.position.x"}, "picks entries of a Dict"),
    ],
)
def test_bad_obs_keys(settings, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        asyncrl.run(env=Telling, **settings)


def test_a_simulator_with_one_licence_runs_since_the_probe_is_closed_first(tmp_path):
    class Licensed(Counter):
        def __init__(self):
            super().__init__()
            (tmp_path / "licence").touch(exist_ok=False)

        def close(self):
            (tmp_path / "licence").unlink()

    assert asyncrl.run(**QUICK | {"num_envs": 1}, env=Licensed, train_for_steps=64).summary["score_mean"] == 3


def test_a_slow_env_gets_fewer_copies_and_says_how_long_to_wait(capsys):
    config = load(asyncrl.run(env=f"{USER_ENVS}:Slow", num_workers=1, train_for_steps=1, device="cpu").run_dir)[
        "config"
    ]
    assert config["num_envs"] <= 2  # a step takes at least 50 ms
    assert config["batch_size"] == config["num_envs"] * config["rollout"]
    expected = int(re.search(r"first update about (\d+) s", capsys.readouterr().out)[1])
    assert expected >= 0.05 * config["batch_size"]


def test_a_mask_that_reset_leaves_out_is_refused():
    class LateMask(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": np.ones(2)}

    with pytest.raises(asyncrl.SettingsError, match="Return it from both"):
        asyncrl.run(env=LateMask)
