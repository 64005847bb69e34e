"""A run that is not learning says why, once. One that is fine says nothing."""

import re

import pytest
from helpers import QUICK, USER_ENVS, plan_run

import asyncrl
from asyncrl.runner.monitoring.diagnosis import Diagnosis

HEALTHY = {
    "episodes": lambda steps: steps // 20,
    "score_mean": lambda steps: 20 + steps / 1000,
    "return_mean": 1.0,
    "length_mean": 20.0,
    "running_return_mean": None,
    "reward_seen": True,
    "entropy": 0.6,
    "updates": 0,
}
NO_SCORE = {"episodes": 0, "score_mean": None, "return_mean": None}
NO_REWARD = {"reward_seen": False, "score_mean": 0.0, "return_mean": 0.0}


def warnings(metrics=None, limit=100_000, **settings):
    """The steps and the text of each warning, over 100 reports. A metric is a constant or a function of the steps."""
    plan = plan_run(**{"seed": 0, "num_envs": 4, "serial_mode": True, "train_for_steps": limit} | settings)
    diagnosis, found = Diagnosis(plan), []
    for steps in range(limit // 100, limit + 1, limit // 100):
        values = {name: x(steps) if callable(x) else x for name, x in (HEALTHY | (metrics or {})).items()}
        for policy in range(len(plan.policies)):
            report = values | {"policy": policy, "steps": steps, "progress": steps / limit}
            found += [(steps, text) for text in diagnosis.warnings(report)]
    assert not {flag for _, text in found for flag in re.findall(r"--(\w+)", text)} & plan.review.unused.keys()
    return found


def falling(first, later):
    return lambda steps: first if steps <= 5000 else later


@pytest.mark.parametrize(
    ("settings", "count", "fix"),
    [
        ({"batch_size": 8192, "num_epochs": 2}, "only about 24 updates", "Lower --batch_size (now 8,192)"),
        ({"batch_size": 8192, "num_epochs": 2, "num_policies": 2}, "Policy 0: This run", "Lower --batch_size"),
        ({"algo": "a2c", "rollout": 1000}, "about 25 updates", "Lower --num_envs (now 4) or --rollout (now 1,000)"),
        ({"algo": "dqn", "replay_ratio": 0.05, "replay_start": 0}, "only about 20 updates", "Raise --replay_ratio"),
        ({"algo": "dqn", "replay_start": 150_000}, "at most one update", "Lower --replay_start (now 150,000)"),
    ],
)
def test_too_few_updates_are_foreseen_at_the_first_report(settings, count, fix):
    [(steps, text)] = warnings(**settings)
    assert steps == 1000 and count in text and fix in text


def test_a_few_more_updates_are_named_halfway_unless_the_score_has_risen():
    assert [steps for steps, _ in warnings({"score_mean": 20.0}, batch_size=4096, num_epochs=2)] == [50_000]
    assert warnings(batch_size=4096, num_epochs=2) == []


def test_with_a_time_limit_the_updates_are_judged_once_the_speed_is_known():
    assert [steps for steps, _ in warnings(batch_size=8192, num_epochs=2, train_for_seconds=60)] == [25_000]


@pytest.mark.parametrize(
    ("settings", "entropy", "fix"),
    [
        ({}, falling(1.3, 0.01), "Lower --learning_rate (now 0.003), or raise --exploration_loss_coeff"),
        ({"env": "toy_continuous"}, falling(-0.5, -4.5), "--learning_rate"),
        ({"lr_schedule": [[0, 0.1], [1000, 0.01]]}, falling(1.3, 0.01), "Lower the rates in --lr_schedule"),
    ],
)
def test_collapsed_entropy_is_named_if_the_score_has_not_risen(settings, entropy, fix):
    [(steps, text)] = warnings({"entropy": entropy, "score_mean": 20.0}, **settings)
    assert steps == 10_000 and "entropy has collapsed" in text and fix in text


def test_no_episode_ends_is_named_if_the_rewards_do_not_rise():
    [(steps, text)] = warnings(NO_SCORE | {"running_return_mean": lambda steps: -steps / 4})
    assert steps == 20_000 and "No episode has ended in 5,000 steps of each env" in text and "--env_wrappers" in text


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"algo": "dqn"}, "add --intrinsic_reward rnd"),
        ({"intrinsic_reward": "rnd"}, "raise --intrinsic_reward_coeff"),
        ({"algo": "a3c"}, "raise --exploration_loss_coeff"),
    ],
)
def test_no_reward_is_named_after_a_quarter_of_the_budget(settings, fix):
    [(steps, text)] = warnings(NO_REWARD, limit=400_000, **settings)
    assert steps == 100_000 and "Every reward" in text and fix in text


@pytest.mark.parametrize(
    ("metrics", "settings"),
    [
        pytest.param({"entropy": falling(0.69, 0.001)}, {}, id="solved"),
        pytest.param({"entropy": falling(0.2, -1.5), "score_mean": 1.0}, {"env": "toy_continuous"}, id="Gaussian"),
        pytest.param({"entropy": falling(1.3, 0.0), "score_mean": 1.0}, {"algo": "dqn"}, id="no actor-critic"),
        pytest.param(
            {"entropy": falling(0.69, 0.0), "score_mean": falling(4, 3), "length_mean": falling(1.7, 3)},
            {},
            id="toy_time_limit",
        ),
        pytest.param({"entropy": 0.0, "score_mean": 1.0}, {}, id="one legal action"),
        pytest.param(NO_SCORE | {"running_return_mean": lambda steps: max(steps - 5000, 0)}, {}, id="continuing"),
        pytest.param(NO_REWARD | {"reward_seen": lambda steps: steps > 45_000}, {}, id="sparse"),
        pytest.param(NO_REWARD | {"reward_seen": True}, {}, id="zero-sum"),
        pytest.param(NO_REWARD | {"return_mean": 0.01}, {}, id="another rank's reward"),
        pytest.param(NO_REWARD | NO_SCORE, {"limit": 5000, "batch_size": 1024}, id="smoke test"),
    ],
)
def test_no_false_alarm(metrics, settings):
    assert warnings(metrics, **settings) == []


def test_a_run_warns_once_on_the_console_and_in_its_log(capsys):
    settings = QUICK | {"num_envs": 2, "rollout": 64, "batch_size": 2048, "train_for_steps": 12_000}
    env = {"env": f"{USER_ENVS}:Forever", "env_kwargs": {"length": -1}}
    env["env_wrappers"] = [{"ClipReward": {"min_reward": 0, "max_reward": 0}}]
    result = asyncrl.run(**settings, **env)
    for text in (capsys.readouterr().out, (result.run_dir / "train.log").read_text()):
        causes = ("too few to learn", "No episode has ended", "Every reward in", "Warning:")
        assert [text.count(cause) for cause in causes] == [1, 1, 1, 3]


def test_a_learning_rate_that_is_far_too_high_is_named(capsys):
    settings = QUICK | {"algo": "a2c", "rollout": 16, "batch_size": 64, "learning_rate": 0.5}
    asyncrl.run(**settings, env="CartPole-v1", train_for_steps=11_000)
    assert capsys.readouterr().out.count("The entropy has collapsed") == 1
