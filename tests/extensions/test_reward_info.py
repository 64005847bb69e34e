import gymnasium
import numpy as np
import pytest
from helpers import QUICK, plan_run
from test_extensions import LEARNERS

import asyncrl
from asyncrl.core.errors import SettingsError


class Tips(gymnasium.Env):
    """The reward is for action 0. A larger tip is for action 1."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, ends="truncated"):
        self.ends = ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.ones(1, np.float32), {"tip": 100.0, "wage": 100.0, "pair": np.zeros(2)}

    def step(self, action):
        self.steps += 1
        info = {"tip": 3.0 * action, "wage": float(self.steps), "pair": np.zeros(2)}
        ended = [self.steps == 4 and self.ends == kind for kind in ("terminated", "truncated")]
        return np.ones(1, np.float32), float(action == 0), *ended, info


class SeesRewards(asyncrl.Extension):
    def loss(self, batch):
        tip = batch["reward"] - 0.5 * (batch["action"].squeeze(-1) == 0)
        return {"tip": tip, "largest": tip[batch["valid"]].amax()}


@pytest.mark.parametrize("algo", [algo for algo in LEARNERS if algo != "sac"])
@pytest.mark.parametrize(("weight", "score"), [(1, 0), (0.1, 4)])
def test_an_entry_rewards_the_action_that_returned_it_and_is_not_in_the_score(algo, weight, score):
    settings = QUICK | LEARNERS[algo] | {"algo": algo, "env": Tips, "gamma": 0.5, "train_for_steps": 2000}
    run = asyncrl.run(**settings, reward_info="tip", reward_info_coeff=weight, learning_rate=3e-3)
    assert asyncrl.evaluate_run(run.run_dir, env=Tips, episodes=2, deterministic=True)["mean"] == score
    assert run.summary["return_mean"] == run.summary["score_mean"]


@pytest.mark.parametrize(("ends", "wages"), [("terminated", [1, 2, 3, 0]), ("truncated", [1, 2, 3, 4])])
def test_it_is_scaled_like_the_reward_and_never_comes_from_the_next_episode(ends, wages):
    asyncrl.register_extension("sees", SeesRewards)
    settings = QUICK | {"env": Tips, "env_kwargs": {"ends": ends}, "rollout": 20, "batch_size": 40}
    summary = asyncrl.run(
        **settings, extensions="sees", reward_info="wage", reward_info_coeff=3, reward_scale=0.5, train_for_steps=400
    ).summary
    assert summary["sees/tip"] == pytest.approx(1.5 * np.mean(wages))
    assert summary["sees/largest"] == pytest.approx(1.5 * max(wages))


def test_a_schedule_can_end_it():
    settings = QUICK | {"env": Tips, "gamma": 0.5, "reward_info": "tip", "train_for_steps": 3000}
    run = asyncrl.run(**settings, schedule=[[100, {"reward_info_coeff": 0}]], learning_rate=3e-3)
    assert run.summary["reward_info/reward_size"] == 0
    assert asyncrl.evaluate_run(run.run_dir, env=Tips, episodes=2, deterministic=True)["mean"] == 4


def test_a_missing_entry_and_an_array_are_refused():
    with pytest.raises(SettingsError, match=r"--reward_info asks for info\['tips'\].*tip"):
        plan_run(env=Tips, reward_info="tips")
    with pytest.raises(SettingsError, match=r"one number for each step, and info\['pair'\] has the shape \(2,\)"):
        plan_run(env=Tips, reward_info="pair")


@pytest.mark.parametrize("change", [{}, {"reward_info_coeff": 0.5}, {"reward_info": "wage"}])
def test_a_saved_replay_is_restored_only_with_the_bonuses_that_are_in_its_rewards(change):
    settings = QUICK | LEARNERS["dqn"] | {"algo": "dqn", "env": Tips, "reward_info": "tip", "experiment": "run"}
    asyncrl.run(**settings, train_for_steps=300)
    log = (asyncrl.run(**settings | change, train_for_steps=400).run_dir / "train.log").read_text()
    assert ("Restored the replay" in log) == (not change)
    assert all(f"does not fit this run's {name}." in log for name in change)
