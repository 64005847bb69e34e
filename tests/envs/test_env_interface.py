"""What an env may do where it meets the trainer: masks, wrappers, generators, threads and wrong values."""

import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from edge_envs import EmptyHead, Gambler, MaskMethod, Quiz
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import PROCESSES, QUICK, ROOT, Training, command, in_process, load, script
from test_envs import roll_out

import asyncrl
from asyncrl.core.spaces import BadValue, Spaces

EDGE_ENVS = ROOT / "tests/edge_envs.py"
BRIEF = QUICK | {"train_for_steps": 128}


def vector(env, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([env] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    "env",
    [
        MaskMethod,
        lambda: wrappers.FrameStackObservation(wrappers.TimeLimit(MaskMethod(length=5), 2), 2),
        *(lambda mode=mode: vector(lambda: MaskMethod(length=2, truncates=True), mode) for mode in AutoresetMode),
    ],
)
@pytest.mark.parametrize("algo", ["appo", "dqn"])
def test_a_mask_is_read_from_action_masks(env, algo, capsys):
    result = asyncrl.run(**BRIEF, algo=algo, env=env)
    assert result.summary["restarts"] == 0  # an illegal action raises
    assert "Found an action mask" in capsys.readouterr().out
    assert asyncrl.evaluate_run(result.run_dir, env=env, episodes=20)["episodes"] == 20


@pytest.mark.parametrize("algo", ["appo", "dqn"])
def test_a_policy_that_had_a_mask_does_not_act_without_one(algo):
    run_dir = asyncrl.run(**BRIEF, algo=algo, env="Taxi-v4").run_dir
    policy, (obs, info) = asyncrl.load_policy(run_dir), asyncrl.make_env(run_dir).reset(seed=0)
    assert info["action_mask"][policy.act(obs, action_mask=info["action_mask"])[0]]
    with pytest.raises(ValueError, match="action_mask"):
        policy.act(obs)
    if algo == "dqn":
        with pytest.raises(ValueError, match="action_mask"):
            policy.value(obs)
    else:
        assert policy.value(obs) == policy.value(obs, action_mask=info["action_mask"])


@pytest.mark.parametrize("algo", ["appo", "dqn"])
def test_a_head_with_no_legal_choice_gets_choice_0(algo):
    result = asyncrl.run(**BRIEF | {"train_for_steps": 1500}, algo=algo, env=EmptyHead)
    assert result.summary["restarts"] == 0
    assert asyncrl.evaluate_run(result.run_dir, env=EmptyHead, deterministic=True)["mean"] == 1


def test_only_a_mask_that_leaves_no_head_anything_is_a_fault():
    spaces = Spaces(Discrete(2), MultiDiscrete([2, 3]), masked=True)
    assert spaces.read_mask([[0, 0], [0, 1, 0]]).tolist() == [1, 0, 0, 1, 0]
    timestep = {"obs": np.zeros(1, int), "action_mask": spaces.read_mask(np.zeros(5))[None]}
    assert spaces.invalid_observations(timestep) == {0: "action_mask allows no action"}
    with pytest.raises(BadValue, match="1 for a legal choice"):
        spaces.read_mask(np.array([0, -np.inf, 0, 0, -np.inf]))


def test_one_object_for_many_envs_is_refused():
    env = Quiz()
    for factory in (lambda: env, lambda: wrappers.TimeLimit(env, 5)):
        with pytest.raises(asyncrl.SettingsError, match=r"same env object.*Build a new env"):
            asyncrl.run(**BRIEF, env=factory)
    with pytest.raises(asyncrl.SettingsError, match="one env object several times"):
        asyncrl.run(**BRIEF, env=lambda: SyncVectorEnv([lambda: env] * 2))
    assert not Path("train_dir").exists()
    assert asyncrl.run(**BRIEF | {"num_envs": 1}, env=lambda: env).summary["steps"] == 128


def test_envs_that_the_user_keeps_a_list_of_are_not_taken_for_one():
    kept = []
    assert asyncrl.run(**BRIEF, env=lambda: kept.append(Quiz()) or kept[-1]).summary["steps"] == 128


def paid_50():
    return Quiz(prize=0, wage=50, length=3)


@pytest.mark.parametrize(
    "env",
    [
        lambda: wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(paid_50())),
        lambda: wrappers.ClipReward(wrappers.NormalizeReward(paid_50()), -1, 1),
        *(lambda mode=mode: vector(lambda: wrappers.NormalizeReward(paid_50()), mode) for mode in AutoresetMode),
        lambda: wrappers.vector.NormalizeReward(vector(paid_50)),
    ],
)
def test_the_score_is_the_return_from_below_a_normalising_wrapper(env, capsys):
    result = asyncrl.run(**BRIEF, env=env)
    assert result.summary["score_mean"] == 150 != result.summary["return_mean"]
    assert "the returns before that wrapper" in capsys.readouterr().out
    assert asyncrl.evaluate_run(result.run_dir, env=env, episodes=3)["scores"] == [150] * 3


def test_normalising_inside_an_async_vector_env_is_refused():
    with pytest.raises(asyncrl.SettingsError, match="Remove NormalizeReward"):
        asyncrl.run(**BRIEF, env=lambda: AsyncVectorEnv([lambda: wrappers.NormalizeReward(paid_50())]))


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def draw_all():
    return random.random(), np.random.rand(), torch.rand(()).item()


@pytest.mark.parametrize(
    "placement",
    [
        QUICK | {"eval_every_steps": 64},
        PROCESSES | {"seed": 0, "algo": "ppo", "rollout": 8, "inference": "central"},
    ],
    ids=["serial", "processes"],
)
def test_global_generators_are_seeded_and_the_callers_are_left_alone(placement):
    results = []
    for callers_seed in (1, 2):
        seed_all(callers_seed)
        expected = draw_all()
        seed_all(callers_seed)
        run = asyncrl.run(**placement, env=f"{EDGE_ENVS}:Gambler", train_for_steps=128)
        scores = asyncrl.evaluate_run(run.run_dir, env=Gambler, episodes=3)["scores"]
        assert draw_all() == expected
        results.append((load(run.run_dir)["progress"]["recent"]["score"], scores))
    assert results[0] == results[1]
    assert len(set(results[0][0])) == 100 and len(set(results[0][1])) == 3


class BadObservation(Quiz):
    """From its step `at` on, returns `value` as the observation."""

    def __init__(self, space, value, at):
        super().__init__(length=100)
        self.observation_space, self.value, self.at = space, value, at

    def show(self, question):
        return self.value if self.t >= self.at else np.zeros(self.observation_space.shape, int)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (Box(0, 255, (2,), np.uint8), np.array([300, 1]), "obs holds 300"),
        (Box(0, 255, (2,), np.uint8), [3, -1], "obs holds -1"),
        (Discrete(3), 1.5, "obs holds 1.5"),
        (Box(-1, 1, (2,)), [np.nan, 0], "obs holds NaN"),
    ],
)
def test_a_value_outside_its_space_is_a_fault_that_names_the_field(space, value, message):
    for at, when in ((0, "reset"), (1, "step")):
        with pytest.raises(asyncrl.SettingsError, match=f"After a {when} .*{message}"):
            asyncrl.run(**BRIEF, env=lambda at=at: BadObservation(space, value, at))
    [fault] = roll_out(lambda: BadObservation(space, value, 8), 9)[1]
    assert message in fault


class NoSeed(Quiz):
    def reset(self):
        return super().reset()[0]


class FourValues(Quiz):
    def step(self, action):
        obs, reward, done, _, info = super().step(action)
        return obs, reward, done, info


@pytest.mark.parametrize(
    "env",
    [
        NoSeed,
        FourValues,
        lambda: wrappers.TimeLimit(NoSeed(), 9),
        lambda: wrappers.TimeLimit(FourValues(), 9),
        lambda: vector(NoSeed),
        type("Env", (), {"__module__": "gym.core"}),
    ],
)
def test_the_old_gym_api_is_named_before_any_worker_starts(env):
    with pytest.raises(asyncrl.SettingsError, match=r"old Gym API.*Shimmy") as raised:
        asyncrl.run(env=env)
    assert "Traceback" not in str(raised.value) and not Path("train_dir").exists()


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda obs: 1 / 0, asyncrl.RunError, "ZeroDivisionError"),
        (lambda obs: (obs, None, False, False, {}), asyncrl.SettingsError, "the reward is None"),
        (lambda obs: (obs, 0.0, False, False, None), asyncrl.SettingsError, "must be a dict"),
        (lambda obs: (obs[:2], 0.0, False, True, {}), asyncrl.SettingsError, r"has shape \(2,\)"),
        (lambda obs: sys.exit(3), asyncrl.SettingsError, r"ended the program, at .*test_env_interface\.py"),
    ],
)
def test_any_fault_in_the_trial_step_ends_the_run_at_once(step, error, message):
    class Broken(Quiz):
        def step(self, action):
            return step(self.ask())

    with pytest.raises(error, match=message):
        asyncrl.run(env=Broken)
    assert not Path("train_dir").exists()


def test_a_file_that_parses_the_command_line_is_named(capsys, monkeypatch):
    Path("mine.py").write_text("import argparse\n\nargs = argparse.ArgumentParser().parse_args()\n")
    monkeypatch.setattr(sys, "argv", ["asyncrl", "train", "--env", "mine.py:Env"])
    assert in_process("train", "--env", "mine.py:Env") == 2
    stderr = capsys.readouterr().err
    assert "mine.py, line 3: args = " in stderr and "read asyncrl's flags as its own" in stderr


def test_a_factory_may_take_its_settings_as_one_dict():
    def factory(env_config):
        return Quiz(prize=0, wage=env_config.pop("wages", [7])[0])

    assert asyncrl.run(**BRIEF, env=factory, env_kwargs={"wages": [5]}).summary["score_mean"] == 5
    assert asyncrl.run(**BRIEF, env=factory).summary["score_mean"] == 7
    with pytest.raises(asyncrl.SettingsError, match="do not fit"):
        asyncrl.run(**BRIEF, env=lambda size: Quiz(), env_kwargs={"sise": 5})


@pytest.mark.parametrize("algo", ["appo", "a3c", "r2d2"])
def test_an_env_may_change_torchs_defaults(algo):
    class Doubles(Quiz):
        def __init__(self):
            super().__init__()
            torch.set_default_dtype(torch.float64)
            torch.set_grad_enabled(False)

        def step(self, action):
            assert torch.zeros(1).dtype == torch.float64
            return super().step(action)

    try:
        flags = {"serial_mode": True, "device": "cpu", "num_envs": 2, "train_for_steps": 1024}
        result = asyncrl.run(**flags, algo=algo, env=Doubles)
        assert result.summary["updates"] > 0 and result.summary["restarts"] == 0
        assert asyncrl.evaluate_run(result.run_dir, env=Doubles, episodes=2)["episodes"] == 2
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)


def test_a_factory_may_use_an_id_that_is_registered_under_the_main_guard():
    done = script(
        "import gymnasium, asyncrl\n"
        "from asyncrl.envs.toys import DiscreteToy\n"
        "class Mine(DiscreteToy): pass\n"
        "if __name__ == '__main__':\n"
        "    gymnasium.register('Mine-v0', entry_point='__main__:Mine')\n"
        "    gymnasium.register('Outer-v0', entry_point=lambda: gymnasium.make('Mine-v0'))\n"
        "    asyncrl.run(env=lambda: gymnasium.make('Outer-v0'), num_workers=1, train_for_steps=64, device='cpu')\n"
    )
    assert done.returncode == 0 and "Reached train_for_steps" in done.stdout, done.stderr
    assert "Mine-v0" not in gymnasium.registry


ONE_WORKER = PROCESSES | {"num_workers": 1, "num_envs": 2, "train_for_steps": 128}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("LeavesAThread", {}),
        ("Remote", {"env_kwargs": {"method": "spawn"}, "num_envs": 1}),
        pytest.param("Remote", {}, marks=pytest.mark.full),
        pytest.param("LeavesAThread", {"serial_mode": True}, marks=pytest.mark.full),
        pytest.param("LeavesAProcess", {}, marks=pytest.mark.full),
        pytest.param("LeavesAProcess", {"serial_mode": True}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_run_with_an_env_that_has_threads_or_processes_trains_and_exits(env, settings):
    with Training(**ONE_WORKER | settings, env=f"{EDGE_ENVS}:{env}") as training:
        assert training.finish() == 0, training.output
        assert "Rebuilding" not in training.output and "before it had closed" not in training.output
    if settings.get("serial_mode"):
        assert command("evaluate", training.run_dir, "--env", f"{EDGE_ENVS}:{env}").returncode == 0


def test_envs_that_are_slow_to_close_are_each_closed_or_named():
    kwargs = {"seconds": 2, "stuck": 1, "fails": 5}
    with Training(**ONE_WORKER | {"num_envs": 6}, env=f"{EDGE_ENVS}:Lingers", env_kwargs=kwargs) as training:
        assert training.finish() == 0, training.output
        assert sorted(path.name for path in Path().glob("closed_*")) == ["closed_2", "closed_3", "closed_4"]
        assert "Closing env 5 failed: OSError('the licence server is down')" in training.log
        assert "rollout 0 ended before it had closed envs 0 to 1." in training.log
