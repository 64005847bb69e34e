import json

import numpy as np
import pytest
import vizdoom
from helpers import plan_run

from asyncrl.core.errors import SettingsError
from asyncrl.envs.doom import bonuses
from asyncrl.envs.doom.env import DoomEnv
from asyncrl.runs.record import make_record

ALL = {"surroundings", "travel", "aim"}


def travelled(positions, angles):
    travel = bonuses.Travel(positions[0])
    return np.array([travel.step(position, angle) for position, angle in zip(positions[1:], angles[1:], strict=True)])


def test_travel_pays_for_running_forwards_and_little_for_circles_sidesteps_or_running_backwards():
    line = 67j * np.arange(200)
    for angle, reward in ((90, 0.25), (0, 0), (270, -0.25)):
        np.testing.assert_allclose(travelled(line, np.full(200, angle)), reward, atol=1e-9)
    degrees = 20.0 * np.arange(200)
    circle = 193 * np.exp(1j * np.radians(degrees))  # at the same speed
    only_the_means_pull = 0.25 * 193 / 24 / 67
    assert travelled(circle, degrees + 80)[100:].mean() == pytest.approx(only_the_means_pull, rel=0.05)


@pytest.mark.parametrize(
    ("bearing", "turn", "gained"), [(30, 16, 16), (-30, 16, -16), (10, 32, -12), (-20, 352, 8), (20, 0, 0)]
)
def test_aim_pays_for_the_degrees_that_a_turn_gains(bearing, turn, gained):
    assert bonuses.aim(bearing, turn) == pytest.approx(gained / 90)


def test_the_engines_directions_are_those_that_the_bonuses_assume():
    with DoomEnv("doom_battle", travel=True, aim=True) as env, DoomEnv("doom_battle") as plain:
        random, travel, errors, paid = np.random.default_rng(0), {1: [], 2: []}, [], []
        for seed in range(12):
            assert env.reset(seed=seed)[1] == {"travel": 0, "aim": 0}
            plain.reset(seed=seed)
            for _ in range(30):
                game, action = env._game, np.array([1 + seed % 2, 0, 0, 1, random.integers(11)])
                things = game.get_state().labels
                bearing = bonuses.imp_bearing(things)
                x, y, angle = (
                    game.get_game_variable(getattr(vizdoom, name)) for name in ("POSITION_X", "POSITION_Y", "ANGLE")
                )
                *step, info = env.step(action)
                np.testing.assert_equal(step, list(plain.step(action)[:4]))
                if step[2]:
                    break
                travel[action[0]].append(info["travel"])
                if bearing is None:
                    assert info["aim"] == 0
                    continue
                imp = max((thing for thing in things if thing.object_name == "DoomImp"), key=lambda thing: thing.height)
                direction = np.angle(complex(imp.object_position_x - x, imp.object_position_y - y), deg=True)
                errors.append((direction - angle - bearing + 180) % 360 - 180)
                paid.append((info["aim"], (abs(bearing) - abs(bearing + 8 * (action[4] - 5))) / 90))
    assert np.mean(travel[1]) > 0.03 and np.mean(travel[2]) < -0.03
    assert len(errors) > 20 and np.median(np.abs(errors)) < 2
    assert np.median(np.abs(np.diff(paid))) < 0.002


@pytest.mark.parametrize(
    ("settings", "entries"),
    [
        ({}, ALL),
        ({"env": "doom_battle2"}, ALL),
        ({"algo": "impala"}, ALL),
        ({"algo": "r2d2", "replay_capacity": 20_000}, ALL),
        ({"predict_info": "[]", "reward_info": "travel"}, {"travel"}),
        ({"reward_info": "[]"}, set()),
        ({"reward_info": "[]", "predict_info": "surroundings"}, {"surroundings"}),
        ({"preset": "benchmark"}, set()),
        ({"obs_keys": "measurements"}, set()),
        ({"env_wrappers": [{"DelayObservation": {"delay": 1}}]}, set()),
        ({"env_wrappers": [{"TimeLimit": {"max_episode_steps": 9}}], "predict_info": "surroundings"}, {"surroundings"}),
        ({"env": "doom_basic"}, set()),
        ({"env_kwargs": {"aim": False}}, set()),
    ],
)
def test_the_engines_make_only_the_guidance_that_the_learner_uses(settings, entries):
    plan = plan_run(**{"env": "doom_battle", "num_envs": 2} | settings)
    assert {*plan.config.predict_info, *plan.config.reward_info} == entries
    assert (plan.config.optimizer == "soap") == bool(plan.config.reward_info)
    assert not any(plan.eval_env_spec.kwargs.values())
    with plan.env_spec.make() as env:
        assert env.reset(seed=0)[1].keys() == entries


def test_guidance_that_a_wrapper_drops_is_refused_before_the_run_starts(tmp_path):
    (path := tmp_path / "no_info.py").write_text(
        "import gymnasium\n"
        "class NoInfo(gymnasium.Wrapper):\n"
        "    def reset(self, **kwargs):\n"
        "        return self.env.reset(**kwargs)[0], {}\n"
    )
    with pytest.raises(SettingsError, match=r"--predict_info asks for info\['surroundings'\]"):
        plan_run(env="doom_battle", num_envs=2, env_wrappers=[f"{path}:NoInfo"], predict_info="surroundings")


def test_defaults_stay_automatic_in_a_copy_of_a_config_but_edited_values_do_not(tmp_path):
    def saved(plan, **edits):
        (path := tmp_path / "config.json").write_text(json.dumps(make_record(plan.config, plan.auto, "doom") | edits))
        return path

    copy = plan_run(saved(plan_run(env="doom_battle", num_envs=2, gae_lambda=0.95), learning_rate=1e-5))
    assert {"reward_info", "predict_info", "optimizer"} <= set(copy.auto)
    assert not {"learning_rate", "gae_lambda", "num_envs", "seed"} & set(copy.auto)
    other = plan_run(saved(copy), env="doom_basic").config
    assert (other.reward_info, other.predict_info, other.optimizer, other.learning_rate) == ((), (), "adam", 1e-5)


def test_a_guided_runs_config_starts_other_runs(tmp_path):
    plan = plan_run(env="doom_battle", num_envs=2)
    record = json.loads(json.dumps(make_record(plan.config, plan.auto, "doom")))

    def started(**flags):
        (path := tmp_path / "config.json").write_text(json.dumps(record))
        return plan_run(path, **flags).config

    assert started().schedule == started(env="doom_battle2").schedule == plan.config.schedule != ()
    assert not any("gamma" in changes for _, changes in started(gamma=0.9).schedule)
    assert not any("learning_rate" in changes for _, changes in started(with_pbt=True, num_policies=2).schedule)
    wide = started(train_for_frames="100M", num_workers=16, num_envs=128)
    assert min(changes.get("batch_size", 1024) for _, changes in wide.schedule) == wide.batch_size == 1024
    for other in (started(env="doom_basic"), started(algo="ppo")):
        assert (other.reward_info, other.predict_info, other.schedule, other.optimizer) == ((), (), (), "adam")
    for name in ("reward_info", "predict_info", "schedule"):  # as in format 1
        del record[name], record["auto"][record["auto"].index(name)]
    assert (started().reward_info, started().predict_info, started().schedule) == ((), (), ())
