"""Episodes that a time limit cuts short."""

import asyncio
import copy
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from edge_envs import Puck, Quiz
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from helpers import QUICK, make_config
from test_appo import as_batch, build, loss_of
from user_envs import Counter

import asyncrl
from asyncrl.config.context import EnvCosts
from asyncrl.envs.toys import TimeLimitToy

NO_FAKE_STEP = [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED]
SERIAL = {"serial_mode": True, "device": "cpu"}


class WithoutFinalObs(VectorWrapper):
    def step(self, actions):
        return *self.env.step(actions)[:4], {}


def collect(env, batches, **settings):
    """Each batch, and what the learner's model makes of it."""

    async def main():
        found = []
        async with asyncrl.Sampler(**QUICK | settings, env=env, normalize_input=False) as sampler:
            async for batch in sampler:
                found.append((batch, sampler.evaluate(batch)))
                if len(found) == batches:
                    return found

    return asyncio.run(main())


@pytest.mark.parametrize("placement", [{}, {"inference": "central", "async_rl": False}], ids=["local", "central"])
@pytest.mark.parametrize("mode", NO_FAKE_STEP, ids=str)
def test_every_step_arrives_once_in_order_and_with_its_recurrent_state(mode, placement):
    lengths = [(2, False), (3, True), (7, True), (1000, False)]
    envs = [partial(Counter, *own) for own in lengths]
    batches = collect(lambda: SyncVectorEnv(envs, autoreset_mode=mode), 12, use_rnn=True, **placement)
    for batch, now in batches:
        torch.testing.assert_close(now["value"][:-1], batch["value"][:-1])
    for (before, _), (after, _) in itertools.pairwise(batches):
        assert torch.equal(before["obs"][-1], after["obs"][0]) and torch.equal(before["first"][-1], after["first"][0])
    x = {name: torch.cat([batch[name][:-1] for batch, _ in batches]) for name in ("obs", "valid", "terminated")}
    for env, (length, truncates) in enumerate(lengths):
        obs, valid = x["obs"][:, env], x["valid"][:, env]
        assert obs[valid].tolist() == [[1 + t // length, t % length] for t in range(valid.sum())]
        goes_on = (valid & ~x["terminated"][:, env])[:-1]
        assert (obs[1:][goes_on] - obs[:-1][goes_on]).unique(dim=0).tolist() == [[0, 1]]
        assert not (truncates and x["terminated"][:, env].any())
    assert x["valid"][:, 1].sum() >= 0.75 * len(x["valid"])  # the env that is cut most often never waits


def test_envs_that_are_cut_in_turn_lose_no_row_to_waiting():
    class Staggered(Counter):
        def reset(self, **arguments):
            self.length = 6 if self.obs[0] else self.length
            return super().reset(**arguments)

    envs = [partial(Staggered, first, truncate=True) for first in (2, 3, 4, 5)]
    for batch, _ in collect(lambda: SyncVectorEnv(envs, autoreset_mode=AutoresetMode.SAME_STEP), 6):
        assert torch.equal(~batch["valid"][:-1], batch["first"][1:])  # only before an episode's start


@pytest.mark.parametrize("algo", ["appo", "ppo", "dqn"])
@pytest.mark.parametrize("how", [*NO_FAKE_STEP, "no final_obs"], ids=str)
def test_episodes_of_one_truncated_step_are_learnt(how, algo):
    def env():
        envs = [partial(Quiz, truncates=True)] * 8
        if how in NO_FAKE_STEP:
            return SyncVectorEnv(envs, autoreset_mode=how)
        return WithoutFinalObs(SyncVectorEnv(envs, autoreset_mode=AutoresetMode.SAME_STEP))

    result = asyncrl.run(**QUICK | {"num_envs": 8}, algo=algo, env=env, gamma=0.5, train_for_steps=800)
    policy = asyncrl.load_policy(result.run_dir)
    assert result.summary["steps"] == result.summary["episodes"] >= 800
    assert [policy.act(obs, deterministic=True)[0] for obs in np.eye(4)] == [0, 1, 2, 3]


@pytest.mark.full
@pytest.mark.parametrize("algo", ["appo", "a3c", "pqn", "r2d2"])
def test_same_step_autoreset_bootstraps_in_worker_processes(algo):
    def env():
        return SyncVectorEnv([TimeLimitToy] * 4, autoreset_mode=AutoresetMode.SAME_STEP)

    run_dir = asyncrl.run(algo=algo, env=env, seed=0, device="cpu", train_for_steps=60_000).run_dir
    assert asyncrl.evaluate_run(run_dir, env=env, deterministic=True, episodes=4)["mean"] == 3


def test_new_statistics_of_the_returns_change_no_value():
    model, learner, trajectory = build(use_rnn=True)
    batch = as_batch(trajectory, uses=1)
    loss_of(learner, batch)
    before, statistics = model.denormalize(model(batch.timesteps, batch.state)[1]), copy.deepcopy(model.returns)
    trajectory["reward"][:] = 40 + 9 * trajectory["reward"]
    loss_of(learner, as_batch(trajectory, uses=1))
    assert model.returns.mean > statistics.mean + 10 and model.returns.variance > 10 * statistics.variance
    torch.testing.assert_close(model.denormalize(model(batch.timesteps, batch.state)[1]), before, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", [8, *(pytest.param(seed, marks=pytest.mark.full) for seed in (1, 2, 4))])
def test_values_stay_in_the_range_of_possible_returns_when_every_episode_is_cut_short(seed):
    class Watch(asyncrl.Callback):
        def on_metrics(self, run, metrics):
            values.append(metrics.get("value_mean", -1))

    values = []
    flags = {"seed": seed, "lr_schedule": "constant", "train_for_steps": 80_000}
    result = asyncrl.run(**SERIAL, **flags, env=Puck, callbacks=[Watch()])
    assert min(values) > -200 and max(values) < 0
    assert result.summary["score_mean"] > -12  # random play gets -28


def test_a_game_of_several_agents_has_the_usual_discount():
    assert make_config(costs=EnvCosts(agents=3)).gamma == make_config().gamma == 0.99
