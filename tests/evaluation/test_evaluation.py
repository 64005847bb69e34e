"""Evaluation, during training and after it."""

import csv
import time
from pathlib import Path

import pytest
import torch
from helpers import QUICK, USER_ENVS, load, read_lines, read_video
from user_envs import Counter

import asyncrl

RUN = Path("train_dir/run")


def train(**settings):
    return asyncrl.run(**QUICK | {"experiment": "run", "eval_episodes": 3} | settings)


def read_scores():
    return [{k: float(v) if v else None for k, v in row.items()} for row in csv.DictReader((RUN / "scores.csv").open())]


def test_each_row_has_its_step_and_the_best_checkpoint_is_the_one_that_scored_best(tmp_path):
    class BestTheSecondTime(Counter):
        """Each evaluation makes its own env, whose index follows the others'."""

        def __init__(self, env_index):
            super().__init__()
            with (tmp_path / "evaluations").open("a") as tally:
                tally.write("." * (env_index == 4))
            self.reward = -abs((tmp_path / "evaluations").stat().st_size - 2)

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, self.reward, *rest

    settings = {"algo": "ppo", "num_epochs": 4, "eval_every_steps": 128, "train_for_steps": 600, "eval_episodes": 1}
    summary = train(env=BestTheSecondTime, **settings).summary
    rows = read_scores()
    assert [row["steps"] for row in rows] == [128, 256, 384, 512, summary["steps"]]
    assert [row["updates"] for row in rows[:2]] == [16, 32]
    assert all(row["mean_loss"] and row["mean_value"] and row["elapsed"] > 0 for row in rows)
    assert read_lines(RUN)[-1]["eval_score_mean"] == rows[-1]["mean"]
    best = torch.load(RUN / "checkpoints/best.pt", weights_only=True)
    assert best["progress"]["steps"] == max(rows, key=lambda row: row["mean"])["steps"] == 256
    assert {path.suffix for path in (RUN / "checkpoints").iterdir()} == {".pt"}  # no candidate is left


def test_evaluating_changes_nothing_in_training():
    settings = {"algo": "ppo", "env": "CartPole-v1", "train_for_steps": 500, "experiment": None}
    plain, evaluated = (load(train(**settings, eval_every_steps=every).run_dir) for every in (None, 100))
    torch.testing.assert_close(plain["model"], evaluated["model"], rtol=0, atol=0)


@pytest.mark.full
def test_training_goes_on_through_a_long_evaluation_which_skips_the_next_and_says_so(capsys, tmp_path):
    class WaitsForTraining(Counter):
        """The evaluator's env, whose index follows the others', cannot step until they are well ahead."""

        def __init__(self, env_index):
            super().__init__()
            self.index = env_index

        def step(self, action):
            with (tmp_path / "steps").open("a") as tally:  # of all envs, since one worker may run far ahead
                tally.write("." * (self.index < 4))
            while self.index == 4 and (tmp_path / "steps").stat().st_size < 800:
                time.sleep(0.01)
            return super().step(action)

    summary = train(env=WaitsForTraining, serial_mode=False, eval_every_steps=100, train_for_steps=1000).summary
    steps = [row["steps"] for row in read_scores()]
    assert steps[0] < 200 and steps[1] > 600 and steps[-1] == summary["steps"]
    assert "Skipping the evaluation at 2" in capsys.readouterr().out


def test_a_budget_of_frames_plays_whole_episodes_and_a_cap_ends_endless_ones():
    budget = {"eval_frames": 20, "eval_episodes": "auto"}
    train(env=Counter, env_kwargs={"length": 7}, eval_every_steps=64, **budget, train_for_steps=64)
    assert [(row["eval_episodes"], row["mean"], row["capped"]) for row in read_scores()] == [(3, 7, 0)]
    scores = asyncrl.evaluate_run(RUN, env=Counter, frames=14, max_episode_steps=5)
    assert (scores["scores"], scores["capped"], scores["frames"]) == ([5, 5, 5], 3, 15)


def test_the_last_reward_counts():
    class BigFinish(Counter):
        def step(self, action):
            obs, _, terminated, *rest = super().step(action)
            return obs, 10.0 if terminated else 1.0, terminated, *rest

    summary = train(env=BigFinish, eval_every_steps=64, train_for_steps=64).summary
    assert summary["score_mean"] == summary["eval_score_mean"] == 12


def test_identical_episodes_are_not_passed_off_as_a_sample(capsys):
    env = f"{USER_ENVS}:Forever"
    train(env=env, eval_every_steps=64, eval_deterministic=True, train_for_steps=64)
    assert "Only 1 of these 3 episodes is distinct" in capsys.readouterr().out
    assert asyncrl.evaluate_run(RUN, env=env, deterministic=True)["distinct"] == 1
    assert "exact repeats" in capsys.readouterr().err
    varied = asyncrl.evaluate_run(asyncrl.run(**QUICK, env="CartPole-v1", train_for_steps=32).run_dir, episodes=5)
    assert (varied["distinct"], varied["warning"]) == (5, None)


def test_a_resume_keeps_the_scores_up_to_its_checkpoint():
    train(env="toy_discrete", eval_every_steps=64, train_for_steps=128)
    with (RUN / "scores.csv").open("a") as file:
        file.write("999,1,2\n")
    asyncrl.run(experiment="run", train_for_steps=256)
    assert [row["steps"] for row in read_scores()] == [64, 128, 192, 256]


def test_a_failed_evaluation_does_not_end_the_run(capsys):
    def factory(env_index):
        assert env_index < 4, "no licence for a fifth"
        return Counter()

    assert train(env=factory, eval_every_steps=64, train_for_steps=128).summary["outcome"] == "train_for_steps"
    assert "no licence for a fifth" in capsys.readouterr().out


def test_videos_are_recorded_or_refused_before_the_run_starts():
    with pytest.raises(asyncrl.SettingsError, match="cannot render"):
        train(env="toy_discrete", eval_every_steps=64, eval_video=True)
    assert not RUN.exists()
    steps = train(env="CartPole-v1", eval_every_steps=500, eval_video=True, train_for_steps=64).summary["steps"]
    assert len(read_video(RUN / f"videos/step_{steps:012d}.mp4")[0]) > 5
    assert read_scores()[0]["eval_episodes"] == 3
