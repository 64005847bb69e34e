"""Population-based training."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import PROCESSES, QUICK, load, make_config, read_lines
from user_games import Echo

import asyncrl
from asyncrl.learners.pbt import mutate, select
from asyncrl.workers.learner.pbt import PbtHandles, PbtHook, SearchSpace

SMALL = QUICK | {"with_pbt": True, "num_policies": 4, "num_envs": 8}


def test_the_top_stay_the_bottom_copy_them_and_policy_0_never_mutates():
    config, random, scores = make_config(with_pbt=True), np.random.default_rng(0), [1, 10, 2, 9, 5, 8]
    verdicts = [{select(scores, policy, config, random) for _ in range(50)} for policy in range(6)]
    stays, mutates = {(None, False)}, {(None, True)}
    assert verdicts == [{(1, False), (3, False)}, stays, {(1, True), (3, True)}, stays, mutates, mutates]


@pytest.mark.parametrize(("scores", "donor"), [([100, 95], None), ([100, 85], 0), ([-100, -105], None), ([0, 0], None)])
def test_a_score_that_is_barely_better_is_not_copied(scores, donor):
    assert select(scores, 1, make_config(with_pbt=True), np.random.default_rng(0)).donor == donor


def test_mutations_have_the_stated_rates_and_sizes():
    config, random = make_config(with_pbt=True), np.random.default_rng(0)
    draws = [mutate({"x": 2.0, "gamma": 0.999}, {"x": 7.0, "gamma": 0.99}, config, random) for _ in range(20_000)]
    x, gamma = (np.array([draw[name] for draw in draws]) for name in ("x", "gamma"))
    factors = x[(x != 2) & (x != 7)] / 2
    shares = np.mean(x != 2), np.mean(x == 7), np.mean(factors > 1)
    assert shares == pytest.approx((0.15, 0.03, 0.5), rel=0.1)
    assert np.percentile(np.maximum(factors, 1 / factors), [0, 100]) == pytest.approx((1.1, 1.5), abs=0.01)
    assert 0.999 < gamma.max() < 1


@pytest.mark.full
@pytest.mark.parametrize(
    "placement", [{}, PROCESSES | {"serial_mode": False, "batch_size": 32, "num_envs": 8}], ids=["serial", "processes"]
)
def test_pbt_rescues_a_population_whose_learning_rate_is_useless(placement):
    settings = SMALL | placement | {"env": "toy_discrete", "learning_rate": 1e-7, "train_for_steps": 12_000}
    settings |= {"num_epochs": 1, "circular_buffer_size": 1, "lr_schedule": "constant"}
    mutations = {"pbt_mutation_rate": 0.5, "pbt_period_env_steps": 200}
    plain, evolved = (asyncrl.run(**settings | own).summary for own in ({"with_pbt": False}, mutations))
    assert max(own["score_mean"] for own in plain["policies"]) < 0.7
    assert min(own["score_mean"] for own in evolved["policies"]) > 0.85


@pytest.mark.full
def test_pbt_does_so_on_cartpole_with_its_default_settings():
    settings = {"env": "CartPole-v1", "serial_mode": True, "seed": 0, "num_policies": 4, "learning_rate": 1e-7}
    plain, evolved = (asyncrl.run(**settings, with_pbt=own, train_for_steps=200_000).summary for own in (False, True))
    assert plain["score_mean"] < 40 < 150 < evolved["score_mean"]


@pytest.mark.parametrize("algo", ["appo", "dqn"])
def test_a_copy_takes_the_weights_the_optimiser_and_the_settings(algo, monkeypatch):
    copies, exploit = [], PbtHook._exploit_and_explore

    def spy(self):
        exploit(self)
        told = re.findall(rf"policy {self._policy} \(.*copies policy (\d)", Path("train_dir/run/train.log").read_text())
        if len(told) > copies.count(self._policy):
            copies.append(self._policy)
            donor, own = load("train_dir/run" + f"/policies/{told[-1]}" * (told[-1] != "0")), self._worker.checkpoint()
            for saved in (own, donor):  # exploration keeps to each policy's own steps
                saved["model"].pop("epsilon", None)
            torch.testing.assert_close(own["model"], donor["model"], rtol=0, atol=0)
            torch.testing.assert_close(own["learner"]["optimizer"], donor["learner"]["optimizer"], rtol=0, atol=0)
            for name, x in donor["model"].items():
                assert sorted(self._worker._weight_sync._weights[name]) == sorted(x.flatten().tolist())
            assert self._policy or own["pbt"]["values"] == donor["pbt"]["values"]

    monkeypatch.setattr(PbtHook, "_exploit_and_explore", spy)
    own = {"replay_start": 64, "replay_ratio": 1} if algo == "dqn" else {}
    settings = {"pbt_period_env_steps": 128, "pbt_mutation_rate": 1, "pbt_replace_reward_gap": 0, "experiment": "run"}
    summary = asyncrl.run(**SMALL, **settings, **own, algo=algo, env="CartPole-v1", train_for_steps=800).summary
    assert sum(own["pbt/copies"] for own in summary["policies"]) == len(copies) > 3


@pytest.mark.parametrize(("slowdown", "reviewed_at"), [(1, list(range(1, 31))), (10, [10, 20, 30])])
def test_a_policy_is_reviewed_each_time_the_slowest_finishes_a_period(slowdown, reviewed_at, monkeypatch):
    progress = mock.Mock(frames=0, score=1.0, fraction_done=lambda: None)
    config = make_config(with_pbt=True, pbt_period_env_steps=100)
    worker = mock.Mock(config=config, progress=progress, training_done=False, idle=True)
    worker.spec.policy = 0
    scores, reviews = {"round": np.zeros(2, int), "score": np.zeros(2)}, []
    monkeypatch.setattr(PbtHook, "_exploit_and_explore", lambda _: reviews.append(progress.frames // 100))
    hook = PbtHook(worker, SearchSpace({}, {}, []), PbtHandles(scores, mock.Mock()), None)
    for period in range(1, 31):
        progress.frames = 100 * period
        hook.after_training()
        scores["round"][1] = period // slowdown
        hook.after_training()
    assert reviews == reviewed_at


def test_a_run_that_is_limited_by_time_has_its_reviews():
    run = asyncrl.run(**SMALL, env="CartPole-v1", pbt_mutation_rate=1, train_for_seconds=3).run_dir
    assert " mutates: " in (run / "train.log").read_text()


def test_shaping_that_differs_by_agent_is_left_alone():
    def uneven():
        env = Echo()
        env.reward_shaping["caller_1"]["right"] = 2.0
        return env

    summary = asyncrl.run(**SMALL, env=uneven, info_keys=["pay"], pbt_mutation_rate=1, train_for_steps=64).summary
    assert [own["info/pay"] for own in summary["policies"]] == pytest.approx([1.5] * 4, abs=0.1)


def test_each_policy_gets_its_own_shaping_and_all_of_it_resumes():
    settings = SMALL | {"env": Echo, "experiment": "run", "pbt_mutation_rate": 1, "pbt_reset_rate": 0}
    before = asyncrl.run(**settings, info_keys=["pay"], pbt_period_env_steps=10**6, train_for_steps=320).summary
    pay = [own["pbt/shaping/right"] for own in before["policies"]]
    assert pay[0] == 1 and len(set(pay)) == 4
    assert Path("train_dir/run/train.log").read_text().count("shaping/right 1 -> ") == 3
    after = asyncrl.run(**settings, train_for_steps=640, max_grad_norm=3).summary
    for old, new in zip(before["policies"], after["policies"], strict=True):
        assert new["info/pay"] == pytest.approx(old["pbt/shaping/right"])
        assert (new["pbt/learning_rate"], new["pbt/max_grad_norm"]) == (old["pbt/learning_rate"], 3)
    assert len({line["pbt/learning_rate"] for line in read_lines("train_dir/run")}) == 4


def test_doom_is_ranked_by_its_score_and_its_shaping_mutates():
    settings = SMALL | {"num_policies": 2, "num_envs": 2, "batch_size": 8, "pbt_mutation_rate": 1, "pbt_reset_rate": 0}
    match = {"env": "doom_duel_bots", "env_kwargs": {"minutes": 0.01}, "train_for_steps": 64}
    first, second = asyncrl.run(**settings, **match).summary["policies"]
    assert first["pbt/shaping/frag_rise"] == 1 != second["pbt/shaping/frag_rise"]
    assert first["score_mean"] == 0 != first["return_mean"]
