import dataclasses
import json
import sys

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import USER_ENVS
from user_envs import Counter, Faulty, Masked, Nested

from asyncrl.core.errors import RunError, SettingsError
from asyncrl.core.spaces import BadValue, Spaces
from asyncrl.core.trajectory import empty_timestep, step_fields
from asyncrl.envs.batch.factory import make_env_batch
from asyncrl.envs.probe import probe
from asyncrl.envs.registry import find_env_spec


def roll_out(env, steps, width=1, seed=0, reward_scale=1.0, action=lambda timestep: 1, settings=None, **kwargs):
    """The fields of a trajectory, and the faults reported while collecting it."""
    env_spec, faults = find_env_spec(env, kwargs, settings or {}), []
    found = probe(env_spec)
    spaces, env_spec = found.spaces, dataclasses.replace(env_spec, vector_width=found.vector_width)
    env_batch = make_env_batch(env_spec, spaces, range(width), seed, faults.append, reward_scale)
    timesteps = [empty_timestep(step_fields(spaces, env_spec.info_keys), width) for _ in range(steps + 1)]
    for timestep in timesteps:  # slots hold whatever was there before
        for values in timestep.values():
            values[:] = 1
    env_batch.reset(timesteps[0])
    for t in range(steps):
        timesteps[t]["action"][:] = action(timesteps[t])
        env_batch.step(timesteps[t], timesteps[t + 1])
    env_batch.close()
    return {name: np.stack([timestep[name] for timestep in timesteps[:-1]]) for name in timesteps[0]}, faults


def of_env(fields, name, index=0):
    return fields[name][:, index].tolist()


def test_a_termination_is_followed_by_the_next_episodes_first_timestep():
    x, _ = roll_out(Counter, 4, length=2, reward_scale=0.5)
    assert of_env(x, "obs") == [[1, 0], [1, 1], [2, 0], [2, 1]]
    assert of_env(x, "first") == [True, False, True, False]
    assert of_env(x, "terminated") == [False, True, False, True]
    assert x["valid"].all()
    assert of_env(x, "prev_reward") == [0, 0.5, 0, 0.5]
    assert of_env(x, "prev_action") == [[0], [1], [0], [1]]
    assert of_env(x, "episode_length") == [0, 2, 0, 2]
    assert (x["episode_score"][1, 0], x["episode_return"][1, 0]) == (2, 1)


def test_a_truncation_gets_an_invalid_timestep_with_the_final_observation():
    x, _ = roll_out(Counter, 5, length=2, truncate=True)
    assert of_env(x, "obs") == [[1, 0], [1, 1], [1, 2], [2, 0], [2, 1]]
    assert of_env(x, "valid") == [True, True, False, True, True]
    assert of_env(x, "first") == [True, False, False, True, False]
    assert of_env(x, "episode_length") == [0, 2, 0, 0, 2]
    assert not x["terminated"].any()


@pytest.mark.parametrize(
    ("how", "named"),
    [
        ("raise", "the simulator blew up"),
        ("nan_obs", "obs holds NaN"),
        ("inf_reward", "reward is inf"),
        ("shape", "(1,)"),
    ],
)
def test_a_broken_step_is_named_and_dropped_and_its_env_rebuilt(how, named, tmp_path):
    x, faults = roll_out(Faulty, 5, width=2, how=how, marker=str(tmp_path / "broke"))
    assert len(faults) == 1
    assert named in faults[0]
    assert of_env(x, "obs") == [[1, 0], [1, 1], [1, 0], [1, 1], [1, 2]]
    assert of_env(x, "valid") == [True, False, True, True, True]
    assert of_env(x, "first") == [True, False, True, False, False]
    assert of_env(x, "episode_length") == [0, 0, 0, 0, 3]
    assert np.isfinite(x["reward"]).all()
    assert all(of_env(x, "valid", 1))


def test_masks_are_stored_and_a_final_observation_may_allow_nothing():
    x, faults = roll_out(Masked, 8, width=3, action=lambda timestep: timestep["action_mask"].argmax(1)[:, None])
    assert not faults
    assert (x["action_mask"].sum(-1) == np.where(x["valid"], 2, 4)).all()


def test_every_env_of_every_seed_starts_differently():
    starts = [tuple(obs) for seed in (0, 1) for obs in roll_out("CartPole-v1", 1, 8, seed)[0]["obs"][0]]
    assert len(set(starts)) == 16


def test_actions_keep_their_structure_and_stay_in_bounds():
    spaces = Spaces(Nested.observation_space, Nested.action_space)
    low, high = spaces.decode_actions(np.float32([[0, 0, 1, -1, -1e4], [2, 1, 0, 7, 1e4]]))
    assert all(map(spaces.action_space.contains, (low, high)))
    assert (low["push"].tolist(), low["rest"][0], low["rest"][1].tolist()) == ([0, -1e4], -1, [0, 1])
    assert (high["push"].tolist(), high["rest"][0]) == ([5, 1e4], 1)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Box(0, np.inf, (1,)), [0, 1.5]),
        (Box(-np.inf, -5, (1,)), [-7, -5.5]),
        (Box(-30, np.inf, (1,)), [-1, 0.5]),
        (Box(1000, np.finfo(np.float32).max, (1,)), [1000, 1001.5]),
        (Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,)), [-1, 0.5]),
        (Box(0, 8, (1,), np.int32), [0, 6]),
        (Box(2, 4, ()), [2, 3.5]),
    ],
)
def test_box_actions(space, expected):
    actions = Spaces(Discrete(2), space).decode_actions(np.float32([[-1], [0.5]]))
    assert all(map(space.contains, actions))
    assert np.ravel(actions).tolist() == expected


def test_spaces_survive_their_description():
    unsorted = Dict([("b", Box(np.float32([0, -np.inf]), 1)), ("a", MultiDiscrete([[2, 3]]))])
    for observations in (Nested.observation_space, unsorted):
        spaces = Spaces(observations, Nested.action_space)
        rebuilt = Spaces.from_description(json.loads(json.dumps(spaces.describe())))
        assert (rebuilt.observation_space, rebuilt.action_space) == (observations, Nested.action_space)
        assert rebuilt.mismatch(spaces) is None


def test_bad_observations_are_named():
    spaces = Spaces(Dict(n=Discrete(3, start=-1), pixels=Box(0, 255, (2,), np.uint8)), Discrete(2))
    timestep = empty_timestep(step_fields(spaces), 2)
    with pytest.raises(BadValue, match=r"obs\['pixels'\] has dtype float64"):
        spaces.write_obs({"n": 0, "pixels": np.ones(2)}, timestep, 0)
    with pytest.raises(BadValue, match=r"obs\['pixels'\] is missing"):
        spaces.write_obs({"n": 0}, timestep, 0)
    timestep["obs['n']"][:] = -1, 2
    assert spaces.invalid_observations(timestep) == {1: "obs['n'] is outside its space"}
    assert (
        spaces.invalid_observations(timestep | {"action_mask": np.array([[0, 0], [0, 1]], bool)})[0]
        == "action_mask allows no action"
    )


@pytest.mark.parametrize("where", ["user_envs", USER_ENVS])
def test_factories_and_ids_are_found_in_modules_and_files(where):
    assert find_env_spec(f"{where}:Counter", {"length": 7}).make().length == 7
    assert find_env_spec(f"{where}:Faulty", {}).make(index=1).countdown == -1
    registered = find_env_spec(f"{where}:Counter-v0", {"length": 7}).make()
    assert (registered.unwrapped.length, registered.spec.max_episode_steps) == (7, 2)


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("doom_batle", {}, "Did you mean doom_battle?"),
        ("cartpole-v1", {}, "Did you mean CartPole-v1?"),
        ("CartPole-v1", {"gravity": 1}, "env_kwargs do not fit.*gravity"),
        ("doom_basic", {"skill": 1}, "env_kwargs do not fit.*skill"),
        ("no_such_module:make", {}, "no module 'no_such_module'"),
        ("no/such/file.py:make", {}, "no file"),
        ("some/folder:make", {}, "neither a module nor"),
        ("user_envs:Countr", {}, "Did you mean Counter?"),
        ("user_envs:text_observations", {}, r"obs\['words'\] has the space Text"),
        ("user_envs:wrong_shape", {}, r"obs has shape \(2,\), but its space has shape \(3,\)"),
        ("user_envs:not_an_env", {}, "returned a list"),
    ],
)
def test_a_bad_env_is_refused_by_name(env, kwargs, message):
    with pytest.raises(SettingsError, match=message):
        probe(find_env_spec(env, kwargs))


def test_a_files_own_error_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text("import a_missing_dependency\n")
    with pytest.raises(RunError, match=r"(?s)mine.py.*line 1.*a_missing_dependency"):
        find_env_spec("mine.py:make", {})
