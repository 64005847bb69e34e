"""The learning rate that follows the KL divergence, and the standard deviation that follows the observation."""

import dataclasses

import numpy as np
import pytest
import torch
from captured_updates import build, train
from helpers import QUICK, load, plan_run

import asyncrl

ADAPTIVE = {"lr_schedule": "kl_adaptive_epoch", "learning_rate": 0.004, "optimizer": "adam"}


@pytest.mark.parametrize(
    ("case", "settings", "period"),
    [
        ("ppo, uneven minibatches", {}, 2),
        ("appo", {"circular_buffer_size": 3}, 3),
        ("appo", {"lr_schedule": "kl_adaptive_minibatch"}, 1),
    ],
)
def test_the_rate_follows_sample_factorys_rule_and_is_the_one_applied(case, settings, period):
    limits = {"lr_schedule_kl_threshold": 2e-4, "lr_adaptive_min": 0.002, "lr_adaptive_max": 0.007}
    learner, data = build(case, "eager", **ADAPTIVE | limits | settings)
    optimizer, applied = learner.optimizers["optimizer"], []
    step = optimizer.step
    optimizer.step = lambda rate: applied.append(float(rate)) or step(rate)
    metrics, _ = train(learner, data, lambda updates, _: updates == 24)
    rate, expected = 0.004, []
    for start in range(0, 24, period):
        expected += [rate] * period
        kls, steps = zip(*((x["behaviour_kl"], x["trained_steps"]) for x in metrics[start:][:period]), strict=True)
        if (kl := np.average(kls, weights=steps)) > 4e-4:
            rate = max(rate / 1.5, 0.002)
        elif kl < 1e-4:
            rate = min(rate * 1.5, 0.007)
    assert applied == pytest.approx(expected) and max(expected) > 0.004 > min(expected)
    assert learner.counters()["learning_rate"] == pytest.approx(rate)


def test_the_rate_is_resumed_unless_another_is_given():
    settings = ADAPTIVE | {"lr_schedule_kl_threshold": 10, "circular_buffer_size": 2}
    (trained, data), (resumed, _) = (build("appo", "eager", **settings) for _ in range(2))
    train(trained, data, lambda updates, _: updates == 2)
    resumed.load_state_dict(trained.state_dict())
    train(resumed, data, lambda updates, _: updates == 1)
    assert resumed.counters()["learning_rate"] == pytest.approx(0.006)
    resumed.set_hyperparameters(dataclasses.replace(resumed.config, learning_rate=1e-4))
    train(resumed, data, lambda updates, _: updates == 1)
    assert resumed.counters()["learning_rate"] == pytest.approx(1.5e-4)


def test_a_run_saves_and_reports_its_rate_and_has_a_spread_for_each_observation():
    settings = {"env": "toy_continuous", "adaptive_stddev": True, "initial_stddev": 0.4, "update_mode": "eager"}
    result = asyncrl.run(**QUICK, **ADAPTIVE, **settings, lr_schedule_kl_threshold=10, train_for_steps=300)
    assert result.summary["learning_rate"] == load(result.run_dir)["learner"]["adapted_learning_rate"]
    assert result.summary["learning_rate"] == pytest.approx(0.01)  # the highest, from 0.004
    low, high = asyncrl.load_policy(result.run_dir).module(torch.tensor([[0.5], [4.5]]))["stddev"]
    assert abs(low - high) > 1e-3


def test_an_adaptive_spread_starts_at_initial_stddev():
    model = build("appo, hybrid actions", "eager", adaptive_stddev=True, initial_stddev=0.2)[0].model
    stddev = model.distribution_parameters(torch.randn(9, model.feature_size))[:, -2:].exp()
    torch.testing.assert_close(stddev, torch.full((9, 2), 0.2), rtol=0.1, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "dqn", "lr_schedule": "kl_adaptive_epoch"}, "dqn has no such pair"),
        ({"algo": "a3c", "lr_schedule": "kl_adaptive_epoch"}, "a3c has no such pair"),
        ({"lr_schedule": "kl_adaptive_epoch", "lr_adaptive_min": 0.1}, "must not be above"),
        ({"lr_schedule_kl_threshold": 0.1}, "Add --lr_schedule kl_adaptive_epoch"),
        ({"adaptive_stddev": True}, "no Box actions"),
    ],
    ids=str,
)
def test_what_cannot_adapt_is_refused(settings, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        plan_run(**settings)
