"""Capturing, checking and giving up. The CUDA code runs here against a stand-in for torch's graphs."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from asyncrl.core import log
from asyncrl.graphs.cpu.program import CpuBackend, Program
from asyncrl.graphs.cuda import CudaBackend
from asyncrl.graphs.foreign import call_collective
from asyncrl.graphs.step import Capture, StaticStep

CPU = torch.device("cpu")


class StandInGraph(TorchDispatchMode):
    """Repeats the very operations that it saw, on the very tensors."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if not function.is_view:
            self.calls.append((function, arguments, keywords or {}, result))
        return result

    def register_generator_state(self, generator):
        pass

    def capture_begin(self, pool, capture_error_mode):
        self.calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        for function, arguments, keywords, result in self.calls:
            result.copy_(function(*arguments, **keywords))


@pytest.fixture(params=["cpu", "cuda"])
def capture(request, monkeypatch):
    if request.param == "cuda":
        stream = SimpleNamespace(wait_stream=lambda _: None)
        for name in ("Stream", "current_stream", "graph_pool_handle", "synchronize"):
            monkeypatch.setattr(torch.cuda, name, lambda *_: stream)
        for name in ("device", "stream"):
            monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
        monkeypatch.setattr(Capture, "backend", lambda _, device: CudaBackend(device))
    return Capture("The step", enabled=True)


def run(make_step, capture, calls=6):
    """The outputs of each call, the final state, and the warnings."""
    total, generator = torch.zeros(3), torch.Generator().manual_seed(0)
    step = StaticStep(make_step(total, generator), CPU, capture)
    with log.captured() as warnings:
        outputs = [step(i % 2, {"x": torch.full((3,), float(i))})["y"].clone() for i in range(calls)]
    return (outputs, total, generator.get_state()), warnings


def noisy_sum(total, generator):
    def step(variant, inputs):
        return {"y": total.add_(inputs["x"] * torch.rand(3, generator=generator), alpha=1 + variant) * 2}

    return step


def test_checking_a_graph_takes_one_step_and_one_draw(capture):
    replayed, warnings = run(noisy_sum, capture)
    assert (capture.mode, capture.graphs, warnings) == ("graph", 2, [])
    torch.testing.assert_close(replayed, run(noisy_sum, Capture())[0])


def test_a_literal_starts_afresh_in_each_replay():
    step = StaticStep(lambda _, inputs: {"y": torch.tensor([1.0]).add_(inputs["x"])}, CPU, Capture(enabled=True))
    assert [step(None, {"x": torch.ones(1)})["y"].item() for _ in range(5)] == [2] * 5
    assert step.captured(None, {"x": torch.ones(1)})


def test_each_collective_runs_once_in_each_call(capture):
    def with_collective(seen):
        def doubling(x):
            seen.append(x.tolist())
            x.mul_(2)

        def make_step(total, _):
            def step(variant, inputs):
                call_collective(doubling, shared := inputs["x"] + total)
                return {"y": total.add_(shared) + 0}

            return step

        return make_step

    replayed, eager = [], []
    torch.testing.assert_close(run(with_collective(replayed), capture)[0], run(with_collective(eager), Capture())[0])
    assert capture.mode == "graph" and replayed == eager and len(eager) == 6


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: len(x.nonzero()), lambda x: x[x > 1].sum()])
def test_a_step_that_reads_a_value_goes_on_eagerly(read, capture):
    def make_step(total, _):
        return lambda variant, inputs: {"y": total.add_(read(inputs["x"]))}

    results, [warning] = run(make_step, capture)
    assert capture.mode == "eager" and "The step runs eagerly" in warning and "reads a tensor's value" in warning
    torch.testing.assert_close(results, run(make_step, Capture())[0])


@pytest.mark.parametrize("fault", ["wrong state", "wrong output", "cannot build", "cannot replay"])
def test_a_faulty_graph_is_dropped_and_leaves_no_trace(fault, monkeypatch):
    totals, replay = [], Program.replay

    def faulty_replay(program):
        replay(program)
        (totals[0] if fault == "wrong state" else program.outputs["y"]).add_(100)

    def fail(*_):
        raise RuntimeError("out of graphs\nand more")

    monkeypatch.setattr(Program, "replay", fail if fault == "cannot replay" else faulty_replay)
    if fault == "cannot build":
        monkeypatch.setattr(CpuBackend, "build", fail)
    capture = Capture("The step", enabled=True)
    results, [warning] = run(lambda total, generator: totals.append(total) or noisy_sum(total, generator), capture)
    assert capture.mode == "eager" and ("other results" if "wrong" in fault else "(out of graphs)") in warning
    torch.testing.assert_close(results, run(noisy_sum, Capture())[0], rtol=0, atol=0)


def test_work_on_the_weights_alone_is_repeated_only_for_a_new_version():
    weight, versions = torch.ones(2), itertools.chain([0, 0, 1], itertools.repeat(1))

    def function(_, inputs):
        doubled = 2 * weight
        first = inputs["x"] + doubled
        return {"y": first + doubled.mul_(10), "z": inputs["x"] + 3 * weight}

    step, results = StaticStep(function, CPU, Capture(enabled=True), versions.__next__), []
    for value in (1, 2, 3):
        weight.fill_(value)
        results.append([x[0].item() for x in step(None, {"x": torch.zeros(2)}).values()])
    assert [z for _, z in results] == [3, 3, 9]
    assert (results[0][0], results[2][0]) == (22, 66)
