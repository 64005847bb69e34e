"""The components together, turn by turn, with the trajectories that reach the learner laid open."""

import contextlib
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, USER_ENVS

from asyncrl.config.fields import coerce
from asyncrl.config.settings import Config
from asyncrl.learners.appo import AppoLearner
from asyncrl.runner.plan import make_plan
from asyncrl.runner.wiring import wire
from asyncrl.runs.folder import RunFolder
from asyncrl.trajectory import STATE
from asyncrl.workers.component import Report


class Pipeline:
    def __init__(self, stack, monkeypatch, settings):
        self.trajectories, self.messages = [], []
        add = AppoLearner.add

        def record(learner, trajectory):
            self.trajectories.append({name: x.copy() for name, x in trajectory.items()})
            add(learner, trajectory)

        monkeypatch.setattr(AppoLearner, "add", record)
        self.plan = make_plan(coerce(Config, QUICK | settings), None)
        jobs = wire(self.plan, RunFolder(Path()))
        built = [job.build(emit=self.messages.append, **job.handles) for job in jobs]
        self.learner, *self.samplers = (stack.enter_context(contextlib.closing(c)) for c in built)

    def run(self, turns, learner=True):
        for _ in range(turns):
            for component in [self.learner] * learner + self.samplers:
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
        normalize_input=False,
        normalize_returns=False,
    )
    p.run(120)
    model = p.learner._model
    starts = [x[STATE] for x in p.trajectories]
    carried = 0
    for x in p.trajectories:
        rows = {name: torch.from_numpy(v[:-1]) for name, v in x.items() if name != STATE}
        with torch.no_grad():
            parameters, values, after = model(rows, torch.from_numpy(x[STATE]))
        torch.testing.assert_close(values, rows["value"])
        torch.testing.assert_close(model.distribution(parameters, None).log_prob(rows["action"]), rows["log_prob"])
        carried += any(s.shape == after.shape and np.allclose(s, after, atol=1e-5) for s in starts)
    groups = 4 if inference == "central" else 2
    assert carried >= len(p.trajectories) - groups > 10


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
    # 48 rows of 4 envs: 8 episodes each, of 5 steps and a final observation.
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
