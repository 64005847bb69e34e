"""The components together, turn by turn, with the trajectories that reach the learner recorded."""

import contextlib
import copy
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, USER_ENVS

from asyncrl.config.fields import coerce
from asyncrl.config.settings import Config
from asyncrl.core.trajectory import STATE
from asyncrl.learners.learner import Learner
from asyncrl.runner.plan import make_plan
from asyncrl.runner.wiring import wire
from asyncrl.runs.folder import RunFolder
from asyncrl.workers.component import Report


class Pipeline:
    def __init__(self, stack, monkeypatch, settings):
        self.trajectories, self.messages = [], []
        add = Learner.add

        def record(learner, trajectory):
            self.trajectories.append({name: x.copy() for name, x in trajectory.items()})
            add(learner, trajectory)

        monkeypatch.setattr(Learner, "add", record)
        self.plan = make_plan(coerce(Config, QUICK | settings), None)
        jobs = wire(self.plan, RunFolder(Path()))
        built = [job.build(self.messages.append) for job in jobs]
        self.learner, *self.rollout_workers = (stack.enter_context(contextlib.closing(c)) for c in built)

    def run(self, turns, learner=True):
        for _ in range(turns):
            for component in [self.learner, *self.rollout_workers] if learner else self.rollout_workers:
                component.step(0)

    def report(self):
        self.learner.finish()
        return next(m for m in reversed(self.messages) if isinstance(m, Report)).values


@pytest.fixture
def pipeline(monkeypatch):
    with contextlib.ExitStack() as stack:
        yield lambda **settings: Pipeline(stack, monkeypatch, settings)


@pytest.mark.parametrize("inference", ["local", "central"])
@pytest.mark.parametrize("rnn_type", ["gru", "lstm"])
def test_the_learner_computes_what_the_actors_did_and_state_carries_on(pipeline, inference, rnn_type):
    p = pipeline(
        env=f"{USER_ENVS}:Counter",
        env_kwargs={"length": 11, "truncate": rnn_type == "gru"},
        inference=inference,
        num_workers=2,
        num_envs=7,
        use_rnn=True,
        rnn_type=rnn_type,
        use_prev_action_reward=True,
        action_init_gain=1,
        learning_rate=0,
        num_epochs=4,
        normalize_input=False,
        normalize_returns=False,
    )
    p.run(120)
    model = p.learner.model
    starts = np.concatenate([x[STATE] for x in p.trajectories])
    carried = 0
    for x in p.trajectories:
        timesteps = {name: torch.from_numpy(v[:-1]) for name, v in x.items() if name != STATE}
        with torch.no_grad():
            parameters, values, after = model(timesteps, torch.from_numpy(x[STATE]))
        torch.testing.assert_close(values, timesteps["value"].float())
        torch.testing.assert_close(
            model.distribution(parameters, None).log_prob(timesteps["action"]), timesteps["log_prob"]
        )
        carried += sum(np.abs(starts - state).max(axis=1).min() < 1e-5 for state in after.numpy())
    assert carried >= len(starts) - 7 > 50  # all but each env's last


def test_trajectories_join_up_and_every_step_is_counted_and_trained_on_once(pipeline):
    p = pipeline(
        env=f"{USER_ENVS}:Counter", env_kwargs={"length": 5, "truncate": True}, num_epochs=1, circular_buffer_size=1
    )
    p.run(8 * 6 + 2)
    assert len(p.trajectories) == 6
    for before, after in itertools.pairwise(p.trajectories):
        for name in ("obs", "first", "prev_action", "prev_reward"):
            np.testing.assert_array_equal(before[name][-1], after[name][0])
    values = p.report()
    # 48 timesteps of 4 envs: 8 episodes each, of 5 steps and a final observation.
    assert (values["steps"], values["trained_steps"], values["episodes"], values["updates"]) == (160, 160, 32, 6)
    assert values["score_mean"] == 5


@pytest.mark.parametrize(("inference", "groups"), [("local", 1), ("central", 2)])
def test_sampling_waits_for_a_slow_learner_so_lag_is_bounded(pipeline, inference, groups):
    p = pipeline(env="toy_discrete", inference=inference, num_epochs=1, circular_buffer_size=1)
    for _ in range(40):
        p.run(100, learner=False)
        p.run(1)
    lag = p.report()["policy_lag_mean"]
    assert 1 <= lag <= 3
    versions = [int(x["policy_version"][0, 0]) for x in p.trajectories]
    assert versions[: 2 * groups] == [0] * 2 * groups
    assert versions[-1] >= p.report()["updates"] - 3 > 5


@pytest.mark.parametrize("algo", ["ppo", "a2c", "impala"])
@pytest.mark.parametrize("inference", ["local", "central"])
def test_in_synchronous_mode_every_step_uses_the_newest_weights_in_any_worker_order(pipeline, algo, inference):
    settings = {"env": "CartPole-v1", "num_workers": 2, "num_envs": 6, "batch_size": 48, "async_rl": False}
    runs = []
    for reverse in (False, True):
        p = pipeline(algo=algo, inference=inference, **settings)
        if reverse:
            p.rollout_workers.reverse()
        while p.learner.learner.updates < 12:
            p.run(30 if reverse else 0, learner=False)
            p.run(1)
        runs.append(list(p.trajectories))
        versions = np.concatenate([x["policy_version"][:-1] for x in runs[-1]], axis=1)
        assert (versions == np.arange(versions.shape[1]) // 6 * p.plan.config.num_epochs).all()
    np.testing.assert_equal(*runs)


def test_a_wide_slot_reaches_the_learner_a_batch_at_a_time(pipeline):
    p = pipeline(env="toy_discrete", num_envs=10, num_epochs=1, circular_buffer_size=1)
    p.run(22)
    assert [len(x[STATE]) for x in p.trajectories[:6]] == [4, 4, 2, 2, 4, 4]


def test_a3c_replicas_apply_their_own_gradients_to_shared_weights_and_statistics(pipeline):
    p = pipeline(algo="a3c", env="CartPole-v1", num_workers=2, num_envs=3, native_vector_env=False)
    first, second = p.rollout_workers

    def saved():
        contents = copy.deepcopy(p.learner.checkpoint())
        return contents["model"], contents["learner"]["optimizer"]

    start, _ = saved()
    for _ in range(8):
        second.step(0)
    after_one, statistics = saved()
    # The learner worker has not taken a step.
    assert not torch.equal(start["value_head.weight"], after_one["value_head.weight"])
    assert (statistics["steps"], after_one["returns.count"]) == (1, 16)
    for _ in range(8):
        first.step(0)
    replica = first._channels[0].learner.model
    torch.testing.assert_close(replica.value_head.weight, after_one["value_head.weight"], rtol=0, atol=0)
    after_two, statistics = saved()
    assert (statistics["steps"], after_two["returns.count"]) == (2, 24)
    p.rollout_workers.clear()
    p.run(6)
    values = p.report()
    assert (values["updates"], values["steps"], values["trained_steps"]) == (2, 24, 24)
