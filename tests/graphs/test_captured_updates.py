"""A replayed update against the eager one. Replaying torch's own operations has a CUDA graph's semantics."""

import pytest
import torch
from captured_updates import CASES, build, train
from helpers import QUICK
from torch import nn

import asyncrl
from asyncrl.graphs.cpu.program import CpuBackend
from asyncrl.graphs.step import Capture


def state(learner):
    return learner.model.state_dict(), learner.state_dict()


@pytest.mark.parametrize("case", CASES)
def test_50_replays_equal_50_eager_steps(case, monkeypatch):
    monkeypatch.setattr(Capture, "backend", lambda *_: CpuBackend(fuse=False))
    (replayed, data), (eager, _) = build(case, "graph"), build(case, "eager")
    metrics, replays = train(replayed, data, lambda updates, replays: replays == 50 or updates == 100)
    expected, eager_replays = train(eager, data, lambda updates, _: updates == len(metrics))
    assert (replayed.capture.mode, replays, eager.capture.mode, eager_replays) == ("graph", 50, "eager", 0)
    assert [i for i, x in enumerate(metrics) if x["skipped"]] == [15]
    assert replayed.counters().get("target_updates", 5) >= 5
    torch.testing.assert_close(metrics, expected, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(state(replayed), state(eager), rtol=0, atol=0)


@pytest.mark.parametrize("case", [case for case in CASES if "int16" not in case])
def test_fused_updates_agree_with_eager_ones(case):
    """A large epsilon keeps the optimisers from magnifying rounding errors. SOAP's QR would too, so it has no axes."""
    settings = {"adam_eps": 0.01, "soap_max_side": 1}
    (fused, data), (eager, _) = build(case, "graph", **settings), build(case, "eager", **settings)
    (metrics, replays), (expected, _) = (train(x, data, lambda updates, _: updates == 24) for x in (fused, eager))
    assert fused.capture.mode == "graph" and replays > 4
    torch.testing.assert_close(metrics, expected, rtol=2e-3, atol=2e-4, equal_nan=True)
    torch.testing.assert_close(fused.model.state_dict(), eager.model.state_dict(), rtol=1e-4, atol=2e-5)


def test_steps_from_before_a_copy_are_masked_in_a_replay_too():
    learner, data = build("impala", "graph")
    train(learner, data, lambda updates, _: updates == 5)
    learner.load_from_donor(learner.state_dict())
    assert [int(x["trained_steps"]) for x in train(learner, data, lambda updates, _: updates == 5)[0]] == [0] * 5


class Counting(nn.Linear):
    calls = 0

    def __init__(self, space):
        super().__init__(space.shape[0], 4)

    def forward(self, x):
        type(self).calls += 1
        return super().forward(x)


class Capturable(Counting):
    capturable = True


class Reading(Capturable):
    def forward(self, x):
        return super().forward(x) * max(x.abs().max().item(), 1)


@pytest.mark.parametrize(
    ("encoder", "mode", "message"),
    [
        (Counting, "eager", "Counting does not set `capturable"),
        (Capturable, "graph", ""),
        (Reading, "eager", "reads a"),
    ],
)
def test_a_users_module_is_captured_only_if_it_opts_in_and_is_static(encoder, mode, message):
    asyncrl.register_encoder("mine", encoder)
    encoder.calls = 0
    result = asyncrl.run(**QUICK, env="CartPole-v1", algo="impala", encoder="mine", train_for_steps=3000)
    assert result.summary["update_mode"] == mode
    assert message in (result.run_dir / "train.log").read_text()
    assert (encoder.calls > result.summary["updates"]) == (mode == "eager")


@pytest.mark.parametrize("algo", ["appo", "a3c"])
@pytest.mark.parametrize(("given", "ran"), [("auto", "graph"), ("eager", "eager")])
def test_the_summary_has_the_mode_that_ran(algo, given, ran):
    result = asyncrl.run(**QUICK, env="toy_discrete", algo=algo, update_mode=given, train_for_steps=500)
    assert result.summary["update_mode"] == ran
