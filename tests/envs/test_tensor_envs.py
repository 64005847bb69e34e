"""Envs that take and return batches of torch tensors."""

import gymnasium
import numpy as np
import pytest
import torch
from helpers import ROOT, in_process, load, plan_run, read_video
from tensor_envs import Cue, Privileged, rsl_rl_target, vmas_navigation

import asyncrl
from asyncrl.learners.learner import Learner

SMALL = {"seed": 0, "rollout": 8, "batch_size": 128, "learner_threads": 1, "gamma": 0.5}


@pytest.fixture(autouse=True)
def forget_builds():
    Cue.built.clear()
    Cue.closed.clear()


@pytest.fixture
def trajectories(monkeypatch):
    seen, add = [], Learner.add

    def keep(learner, trajectory):
        seen.append({name: torch.as_tensor(x).clone() for name, x in trajectory.items()})
        add(learner, trajectory)

    monkeypatch.setattr(Learner, "add", keep)
    return seen


@pytest.mark.parametrize("algo", ["appo", "ppo", "impala", "pqn", "dqn"])
def test_it_learns_and_is_built_once(algo):
    result = asyncrl.run(**SMALL, env=Cue, algo=algo, num_envs=24, learning_rate=5e-3, train_for_steps=15_000)
    assert (Cue.built, Cue.closed, result.summary["update_mode"]) == ([24], [24], "graph")
    scores = asyncrl.evaluate_run(result.run_dir, env=Cue, episodes=48, deterministic=True)
    assert scores["mean"] > 0.95 * np.mean([2 + i % 16 % 3 for i in range(48)])
    assert Cue.built == Cue.closed == [24, 16]


@pytest.mark.parametrize("final", ["final_obs", "final_observation", None])
@pytest.mark.parametrize("rollout", [1, 7])
def test_every_step_is_trained_on_and_each_truncation_has_its_final_observation(final, rollout, trajectories):
    env = Cue(6, final=final)
    settings = {"env": lambda: env, "algo": "a2c", "rollout": rollout, "seed": 0, "use_rnn": True, "learner_threads": 1}
    summary = asyncrl.run(**settings, reward_scale=2, info_keys="steps", train_for_steps=400).summary
    assert summary["steps"] == summary["trained_steps"] == 6 * env.calls
    assert summary["return_mean"] == 2 * summary["score_mean"] and summary["info/steps"] == summary["length_mean"]
    for i, limit in enumerate(env.limits.tolist()):
        steps = [(x, t) for x in trajectories for t in range(rollout) if x["valid"][t, i]]
        for count, (x, t) in enumerate(steps):
            cue, time, _ = x["obs"][t, i].tolist()
            assert (time, x["first"][t, i], x["reward"][t, i]) == (
                count % limit,
                not time,
                2 * (x["action"][t, i] == cue),
            )
            ends = time == limit - 1
            assert x["obs"][t + 1, i, 1] == time + (bool(final) or not ends)
            assert not (x["first"][t + 1, i] or x["terminated"][t, i] or (ends and x["valid"][t + 1, i]))
            assert x["log_prob"][t + 1, i] < 0  # the policy has seen what the step bootstraps from
            assert x["episode_length"][t, i] == limit * ends


def test_no_observation_passes_through_numpy(monkeypatch):
    shapes, numpy = set(), torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda x, **options: shapes.add(x.shape) or numpy(x, **options))
    asyncrl.run(**SMALL, env=Cue, train_for_steps=1000)
    assert shapes and not [shape for shape in shapes if shape[-2:] == (16, 3)]


def test_a_seed_repeats_and_a_resume_keeps_the_width():
    first, second = (asyncrl.run(**SMALL, env=Cue, num_envs=12, experiment=x, train_for_steps=800) for x in "ab")
    torch.testing.assert_close(load(first.run_dir)["model"], load(second.run_dir)["model"], rtol=0, atol=0)
    resumed = asyncrl.run(env=Cue, experiment="a", train_for_steps=1600)
    assert resumed.summary["updates"] > first.summary["updates"] and Cue.built == [12] * 3


def test_evaluation_and_video_share_the_env_with_training():
    evaluation = {"eval_every_steps": 500, "eval_episodes": 20, "eval_video": True}
    result = asyncrl.run(**SMALL, **evaluation, env=Cue, train_for_steps=2000)
    assert Cue.built == Cue.closed == [16] and result.summary["eval_score_mean"] > 0
    assert len(videos := list(result.run_dir.rglob("*.mp4"))) >= 3 and len(read_video(videos[0])[0]) == 3
    assert result.summary["length_mean"] == pytest.approx(2.7, abs=0.15)


def test_frequent_evaluations_do_not_hide_long_episodes(trajectories):
    (env := Cue(4)).limits = torch.tensor([2, 2, 2, 30])
    asyncrl.run(**SMALL, env=lambda: env, eval_every_steps=1, eval_episodes=1, train_for_steps=600)
    assert sum(int((x["episode_length"] == 30).sum()) for x in trajectories) >= 2


def test_a_callback_sets_its_attributes():
    class Doubling(asyncrl.Callback):
        def on_start(self, run):
            run.set_envs(prize=100.0)

    assert asyncrl.run(**SMALL, env=Cue, train_for_steps=500, callbacks=[Doubling()]).summary["score_mean"] > 50


def test_the_policy_sees_no_privileged_group_and_obeys_the_mask():
    result = asyncrl.run(**SMALL, env=Privileged, train_for_steps=500)
    assert list(asyncrl.load_policy(result.run_dir).observation_space) == ["policy"]
    assert "sees only obs['policy']" in (result.run_dir / "train.log").read_text()
    assert asyncrl.evaluate_run(result.run_dir, env=Privileged)["episodes"] == 30


def test_a_nan_ends_the_run_with_its_progress_saved():
    with pytest.raises(asyncrl.RunError, match="obs holds NaN or infinity"):
        asyncrl.run(**SMALL, env=Cue, env_kwargs={"fails_at": 40}, experiment="run", train_for_steps=5000)
    assert load("train_dir/run")["progress"]["steps"] > 400 and Cue.closed == [16]


@pytest.mark.parametrize("settings", [{"algo": "a3c"}, {"with_pbt": True}, {"batch_size": 9, "rollout": 8}])
def test_a_refused_run_closes_it(settings):
    with pytest.raises(asyncrl.SettingsError):
        plan_run(env=Cue, **settings)
    assert Cue.closed == [16]


def test_settings_that_the_env_overrules_are_printed():
    notes = " ".join(plan_run(env=lambda: Cue(8), num_envs=32, num_workers=2).notes)
    assert "num_envs=8, not 32: that is the tensor env's" in notes and "num_workers=1, not 2: a tensor env" in notes


def test_a_vector_env_that_names_num_envs_keeps_its_own_width():
    def cart_poles(num_envs=2):
        return gymnasium.make_vec("CartPole-v1", num_envs)

    plan = plan_run(env=cart_poles, num_envs=8)
    assert (plan.env_spec.vector_width, plan.env_spec.tensor_env, plan.config.num_envs) == (2, None, 8)


def test_the_example_runs_from_the_command_line():
    env = ROOT / "examples/tensor_env.py:CartPoles"
    assert in_process("train", f"--env={env}", "--num_envs=32", "--train_for_steps=2000", "--experiment=run") == 0
    assert in_process("evaluate", "train_dir/run", f"--env={env}") == 0
    assert in_process("bench", f"--env={env}") == 2


def test_rsl_rls_vec_env():
    settings = SMALL | {"env": rsl_rl_target, "learning_rate": 3e-3, "eval_every_steps": 3000, "eval_episodes": 64}
    summary = asyncrl.run(**settings, eval_deterministic=True, train_for_steps=12_000).summary
    assert summary["length_mean"] == 4 and summary["eval_score_mean"] > -1  # a constant action gets -4


def test_vmas():
    result = asyncrl.run(**SMALL | {"gamma": 0.9}, env=vmas_navigation, num_envs=32, train_for_steps=25_000)
    assert result.summary["length_mean"] <= 20
    assert asyncrl.evaluate_run(result.run_dir, env=vmas_navigation, episodes=64)["mean"] > 0.25  # untrained, 0


@pytest.mark.parametrize("options", [{"continuous_actions": False, "dict_spaces": True, "terminated_truncated": True}])
def test_vmas_in_its_other_forms_resumes_with_the_same_envs(options):
    settings = SMALL | {"env": vmas_navigation, "env_kwargs": options, "experiment": "run"}
    asyncrl.run(**settings, num_envs=4, train_for_steps=300)
    assert load(asyncrl.run(**settings, train_for_steps=600).run_dir)["config"]["num_envs"] == 4
