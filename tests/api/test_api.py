"""The Python interface, from scripts as users write them."""

import asyncio
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import user_envs
from helpers import QUICK, load, script

import asyncrl

OWN_ENV = """
import gymnasium, numpy as np
import asyncrl

class Mine(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    def __init__(self, pay=1.0):
        self.pay = pay
    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}
    def step(self, action):
        return np.zeros(1), self.pay, True, False, {}

def main(env):
    result = asyncrl.run(env=env, num_workers=1, train_for_steps=100, device="cpu")
    print("scores", result.summary["score_mean"], asyncrl.evaluate_run(result.run_dir, env=env)["mean"])
"""


def test_a_script_may_pass_a_lambda_or_an_id_that_it_registered():
    main = "gymnasium.register('Mine-v0', Mine, kwargs={'pay': 3}); main('Mine-v0'); main(lambda: Mine(2))"
    result = script(f"{OWN_ENV}\nif __name__ == '__main__': {main}")
    assert result.returncode == 0, result.stderr
    assert "scores 3.0 3.0" in result.stdout and "scores 2.0 2.0" in result.stdout


def test_a_script_with_no_file_needs_no_guard():
    text = f"{OWN_ENV}\nmain(Mine)"
    result = subprocess.run([sys.executable, "-"], input=text, capture_output=True, text=True, timeout=120)
    assert "scores 1.0 1.0" in result.stdout, result.stderr


@pytest.mark.parametrize(
    "text",
    [
        f"{OWN_ENV}\nmain(Mine)",
        pytest.param("import asyncrl, torch\nasyncrl.run(env='doom_basic', num_envs=1)", marks=pytest.mark.full),
    ],
    ids=["own env", "large spaces"],
)
def test_a_missing_main_guard_is_named(text):
    result = script(text)
    assert result.returncode == 1
    assert 'if __name__ == "__main__":' in result.stderr.splitlines()[-1]
    assert len(list(Path("train_dir").iterdir())) == 1


def test_a_factory_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(asyncrl.SettingsError, match="cannot be sent to the workers"):
        asyncrl.run(env=lambda: lock and user_envs.Counter())


def test_keywords_win_over_a_config():
    config = asyncrl.Config(**QUICK, env="toy_discrete", gamma=0.5, train_for_steps=64)
    saved = load(asyncrl.run(config, gamma=0.25).run_dir)["config"]
    assert (saved["gamma"], saved["train_for_steps"]) == (0.25, 64)


@pytest.mark.full
def test_run_works_inside_a_running_loop_and_runs_can_share_one():
    async def notebook():
        settings = QUICK | {"env": "toy_discrete", "serial_mode": False, "num_workers": 1}
        both = await asyncio.gather(*(asyncrl.run_async(**settings, train_for_steps=n) for n in (64, 128)))
        return [result.summary["steps"] for result in (*both, asyncrl.run(**settings, train_for_steps=32))]

    assert asyncio.run(notebook()) == [64, 128, 32]


def test_cancelling_run_async_saves_and_stops():
    log = Path("train_dir/run/train.log")

    async def cancel():
        settings = QUICK | {"env": "toy_discrete", "serial_mode": False, "num_workers": 1, "train_for_steps": "1B"}
        task = asyncio.create_task(asyncrl.run_async(**settings, experiment="run"))
        while not task.done() and not (log.exists() and "First update" in log.read_text()):
            await asyncio.sleep(0.05)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    assert load("train_dir/run")["progress"]["steps"] > 0
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    assert not [command for command in commands if "--multiprocessing-fork" in command or "fork_server" in command]


def test_a_policy_acts_in_the_envs_own_space_and_never_changes():
    run_dir = asyncrl.run(**QUICK, env=user_envs.Nested, use_rnn=True, train_for_steps=64).run_dir
    policy, env = asyncrl.load_policy(run_dir), user_envs.Nested()
    obs, _ = env.reset()
    action, state = policy.act(obs)
    assert env.action_space.contains(action)
    value = policy.value(obs)
    assert type(value) is float and policy.value(obs, state) != value
    for _ in range(5):
        policy.act(env.observation_space.sample(), state)
    assert policy.value(obs) == value
    np.testing.assert_equal(*(policy.act(obs, state, deterministic=True)[0] for _ in range(2)))
    with pytest.raises(ValueError, match=r"obs\['depth'\] has shape"):
        policy.act(obs | {"depth": np.zeros(3)})


def test_a_policy_obeys_a_mask_and_needs_only_its_checkpoint():
    run_dir = asyncrl.run(**QUICK, env=user_envs.Masked, train_for_steps=64).run_dir
    policy = asyncrl.load_policy((run_dir / "checkpoints/best.pt").rename("alone.pt"), seed=0)
    assert {policy.act(np.zeros(1), action_mask=[1, 0, 0, 1])[0] for _ in range(50)} == {-1, 2}


def test_make_env_takes_a_name_or_a_run_but_never_runs_a_runs_own_code():
    run_dir = asyncrl.run(**QUICK, env="Pendulum-v1", env_kwargs={"g": 3.0}, train_for_steps=32).run_dir
    assert asyncrl.make_env(run_dir).unwrapped.g == 3
    with asyncrl.make_env("doom_battle") as env:
        assert env.reset(seed=0)[0]["screen"].shape == (72, 128, 3)
    custom_run = asyncrl.run(**QUICK, env=user_envs.Counter, train_for_steps=32).run_dir
    for opens in (asyncrl.make_env, asyncrl.evaluate_run):
        with pytest.raises(asyncrl.SettingsError, match="custom code"):
            opens(custom_run)
