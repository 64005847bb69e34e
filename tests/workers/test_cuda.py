"""What runs on a GPU. Each test has a twin on the CPU, with the same settings and threshold."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import captured_updates as captured
import lost_rank
import numpy as np
import psutil
import pytest
import torch
from helpers import QUICK, load, make_config, on_loopback_alone, random_trajectory, wait_until
from tensor_envs import Cue
from test_gpu_transfers import build, groups

import asyncrl
from asyncrl.config.context import Hardware
from asyncrl.core import log
from asyncrl.core.trajectory import STATE
from asyncrl.graphs.step import Capture
from asyncrl.learners.learner import Learner
from asyncrl.models.cores import GRU, LSTM
from asyncrl.models.kernels import recurrent
from asyncrl.runner import wiring
from asyncrl.runner.cuda_modes import cuda_modes, needs_cuda_modes
from asyncrl.shared_mem.weights import Weights
from asyncrl.system import cuda_ipc
from asyncrl.system.transfers import Uploader, host_tensor
from asyncrl.workers.forward import CpuForward, DeviceForward, acting, static_act
from asyncrl.workers.weight_sync import WeightSync, weights_layout


def needs_gpus(count):
    return [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA GPU")]


CUDA = pytest.param("cuda", marks=needs_gpus(1))
on_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])
SMALL = {"env": "toy_image", "seed": 0, "num_envs": 16, "rollout": 8, "gamma": 0.5, "learning_rate": 1e-3}
SMALL |= {"num_workers": 2, "learner_threads": 1, "set_workers_cpu_affinity": False, "update_mode": "graph"}
SMALL |= {"encoder_conv_mlp_layers": [64], "encoder_mlp_layers": [64]}
ACTOR_CRITIC = {"batch_size": 64, "use_rnn": True, "rnn_size": 64, "learning_rate": 2e-3, "lr_schedule": "constant"}
REPLAY = {"replay_start": 256, "replay_capacity": 4096, "replay_ratio": 4, "batch_size": 64, "target_update_every": 20}
REPLAY |= {"q_head_layers": [64]}
LEARNERS = {
    "appo": ACTOR_CRITIC,
    "ppo": ACTOR_CRITIC,
    "r2d2": REPLAY | {"rnn_size": 64, "sequence_length": 8, "burn_in": 2, "batch_size": 128},
    "rainbow": REPLAY | {"v_min": 0, "v_max": 1},
    "iqn": REPLAY,
    "pqn": {"batch_size": 64},
}


@on_each_device
@pytest.mark.parametrize("case", ["appo, gru", "appo, clipped, lstm", "ppo", "r2d2", "rainbow", "iqn", "pqn", "sac"])
def test_graph_updates_agree_with_eager_ones(case, device):
    settings = {"adam_eps": 0.01, "soap_max_side": 1, "device": device}
    (graph, data), (eager, _) = (captured.build(case, mode, **settings) for mode in ("graph", "eager"))
    metrics, replays = captured.train(graph, data, lambda updates, _: updates == 40)
    expected, _ = captured.train(eager, data, lambda updates, _: updates == 40)
    assert graph.capture.mode == "graph" and replays > 10
    torch.testing.assert_close(metrics, expected, rtol=1e-2, atol=1e-3, equal_nan=True)
    torch.testing.assert_close(graph.model.state_dict(), eager.model.state_dict(), rtol=1e-3, atol=1e-4)


@on_each_device
def test_a_tensor_env_learns_on_its_device(device):
    settings = {"env": Cue, "seed": 0, "rollout": 8, "gamma": 0.5, "learning_rate": 5e-3, "learner_threads": 1}
    result = asyncrl.run(**settings, device=device, batch_size=128, train_for_steps=15_000, eval_every_steps=8000)
    assert (result.summary["update_mode"], bool(result.summary["hardware"]["gpu"])) == ("graph", device == "cuda")
    assert asyncrl.evaluate_run(result.run_dir, env=Cue, device=device, episodes=48, deterministic=True)["mean"] > 2.8


@pytest.fixture
def fused_cells(device, monkeypatch):
    """The CPU has no such kernels, so there they are literal formulas."""
    if device != "cpu":
        yield
        return

    def gru(x, gates, h, *_):
        (x_r, x_z, x_n), (h_r, h_z, h_n) = x.chunk(3, 1), gates.chunk(3, 1)
        update = (x_z + h_z).sigmoid()
        return (1 - update) * (x_n + (x_r + h_r).sigmoid() * h_n).tanh() + update * h, x.clone()

    def lstm(x, gates, c, *_):
        i, f, g, o = (x + gates).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c, x.clone()

    monkeypatch.setattr(recurrent, "_has_fused_cells", lambda _: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_thnn_fused_gru_cell", gru, "CPU")
        library.impl("_thnn_fused_lstm_cell", lstm, "CPU")
        yield


@on_each_device
@pytest.mark.parametrize("core", [GRU, LSTM])
def test_fused_cells_give_what_the_trained_pass_does(core, device, fused_cells):
    core = core(5, 7).to(device)
    inputs = torch.randn(6, 3, 5), torch.rand(6, 3) < 0.3, torch.randn(3, core.state_size)
    expected = core(*(inputs := [x.to(device) for x in inputs]))
    with torch.no_grad():
        torch.testing.assert_close(core(*inputs), expected)
        with torch.autocast(device, torch.bfloat16):
            torch.testing.assert_close(core(*inputs), expected, rtol=0, atol=0.05)


@pytest.mark.full
@on_each_device
@pytest.mark.parametrize(
    ("algo", "inference", "precision"),
    [
        ("appo", "central", "bf16"),
        ("appo", "central", "fp32"),
        ("appo", "local", "bf16"),
        ("appo", "local", "fp32"),
        ("ppo", "central", "bf16"),
        ("ppo", "central", "fp32"),
        ("ppo", "local", "bf16"),
        ("ppo", "local", "fp32"),
        ("r2d2", "central", "bf16"),
        ("rainbow", "central", "bf16"),
        ("iqn", "central", "bf16"),
        ("pqn", "central", "bf16"),
    ],
)
def test_a_run_learns_resumes_and_plays_on_the_cpu(algo, inference, precision, device):
    """The resume is serial, so that processes start only once."""
    settings = SMALL | LEARNERS[algo] | {"algo": algo, "inference": inference, "precision": precision, "device": device}
    steps = 20_000 if algo in ("appo", "ppo") else 10_000
    before = asyncrl.run(**settings, experiment="run", train_for_steps=steps)
    after = asyncrl.run(
        **settings | {"num_workers": 1}, experiment="run", serial_mode=True, train_for_steps=steps + 1000
    )
    assert after.summary["updates"] > before.summary["updates"]
    assert before.summary["update_mode"] == after.summary["update_mode"] == "graph"
    assert bool(after.summary["hardware"]["gpu"]) == (device == "cuda")
    assert asyncrl.evaluate_run(after.run_dir, deterministic=True, episodes=50)["mean"] > 0.9


@pytest.mark.full
@on_each_device
@pytest.mark.parametrize(("algo", "serial"), [("appo", True), ("rainbow", True), ("ppo", False)])
def test_a_serial_or_synchronous_run_repeats_from_its_seed(algo, serial, device):
    settings = SMALL | LEARNERS[algo] | {"algo": algo, "serial_mode": serial, "num_workers": 1, "inference": "central"}
    first, second = (load(asyncrl.run(**settings, device=device, train_for_steps=1000).run_dir) for _ in range(2))
    assert first["learner"]["updates"] > 4
    torch.testing.assert_close(first["model"], second["model"], rtol=0, atol=0)


@on_each_device
def test_fp32_keeps_all_of_its_bits(device, request):
    """TF32 would round the inputs to 1."""
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    matmul.fp32_precision = "tf32"
    x = torch.full((16, 64, 16, 16), 1 + 2**-12, device=device)
    identity = torch.eye(64, device=device)
    with cuda_modes(make_config(precision="fp32")):
        results = torch.conv2d(x, identity[..., None, None]), x.reshape(-1, 64) @ identity
    for result in results:
        assert (result - (1 + 2**-12)).abs().max() < 2**-16


def cuda_flags():
    cudnn = torch.backends.cudnn
    return {
        "deterministic": (torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, not cudnn.benchmark),
        "workspace": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        "precision": [x.fp32_precision for x in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)],
    }


@pytest.mark.parametrize(
    ("settings", "repeats", "exact"),
    [
        ({"precision": "bf16"}, False, False),
        ({"precision": "fp32"}, False, True),
        ({"precision": "bf16", "algo": "ppo"}, True, False),
        ({"precision": "bf16", "serial_mode": True}, True, False),
    ],
)
def test_a_gpu_gets_the_switches_that_its_run_needs(settings, repeats, exact):
    config = make_config("pixels", Hardware(16, "cuda", bf16=True), **settings)
    assert needs_cuda_modes(config) == (repeats or exact)
    assert not needs_cuda_modes(make_config("pixels", **settings))
    with cuda_modes(config):
        during = cuda_flags()
    assert (all(during["deterministic"]), during["precision"] == ["ieee"] * 3) == (repeats, exact)


@on_each_device
def test_the_switches_hold_for_each_update_and_the_caller_keeps_its_own(device, monkeypatch):
    seen, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda *given: seen.append(cuda_flags()) or update(*given))
    if device == "cpu":
        monkeypatch.setattr(wiring, "needs_cuda_modes", lambda _: True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    before = cuda_flags()
    asyncrl.run(
        **QUICK | {"device": device}, env="toy_image", precision="fp32", inference="central", train_for_steps=100
    )
    expected = {"deterministic": (True, True, True), "workspace": ":4096:8", "precision": ["ieee"] * 3}
    assert seen and all(during == expected for during in seen)
    assert cuda_flags() == before


@pytest.mark.full
@pytest.mark.parametrize(
    ("device", "loss"), [("cpu", "hangs"), ("cpu", "raises"), pytest.param("cuda", "hangs", marks=needs_gpus(2))]
)
def test_rank_0_saves_from_a_host_copy_when_another_dies_in_an_update(device, loss):
    """NCCL takes a GPU for each rank."""
    variables = "WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
    ranks = f'export {variables}; for i in 0 1; do RANK=$i LOCAL_RANK=$i "$@" & done; wait'
    line = [*on_loopback_alone(), "sh", "-c", ranks, "sh", sys.executable, lost_rank.__file__, device, loss]
    with subprocess.Popen(line) as job:
        try:
            wait_until(lambda: job.poll() is not None or (Path("weights.pt").exists() and saved_late()))
        finally:
            for process in psutil.Process(job.pid).children(recursive=True) if job.poll() is None else ():
                process.kill()
    assert saved_late()
    saved, last_good = load("train_dir/run")["model"], torch.load("weights.pt")
    assert torch.isin(saved["value_head.weight"], last_good).all()


def saved_late():
    if not list(Path("train_dir/run/checkpoints").glob("step_*.pt")):
        return False
    return load("train_dir/run")["learner"]["updates"] == lost_rank.FATAL_UPDATE - 1


@on_each_device
def test_padded_batches_of_any_size_give_the_plain_results_and_fresh_noise(device):
    algorithm, model = build()
    trajectory, generator = random_trajectory(algorithm, model, 9), torch.Generator(device)
    direct = CpuForward(static_act(acting(algorithm, model, None), torch.device("cpu"), Capture()))
    placed, capture = copy.deepcopy(model).to(device), Capture("Inference", enabled=True)
    staged = DeviceForward(static_act(acting(algorithm, placed, generator), placed.device, capture), placed.device)
    for t, widths in enumerate([[3], [4, 3], [1], [2, 3], [4, 5], [3]]):
        for each in (model, placed):  # a captured graph must see new weights
            each.value_head.bias.add_(1)
        with log.captured() as warnings:
            expected, got = direct(groups(trajectory, t, widths)), staged(groups(trajectory, t, widths))
        assert not warnings
        for name in ("value", "distribution", STATE):
            np.testing.assert_allclose(got[name], expected[name], atol=1e-5 if device == "cpu" else 1e-2)
    assert len({staged(groups(trajectory, 0, [9]))["action"].tobytes() for _ in range(5)}) > 1
    assert (capture.mode, capture.graphs) == ("graph", 4)


@on_each_device
def test_staged_weights_go_out_whole_and_in_order(device):
    model, follower = (build()[1].to(device) for _ in range(2))
    weights = Weights(weights_layout(model))
    writer, reader = WeightSync(model, weights, staged=True), WeightSync(follower, weights, staged=True)
    writer.publish(1, wait=False)
    assert weights.version == -1
    first = copy.deepcopy(model.state_dict())
    model.value_head.bias.add_(1)
    writer.publish(2, wait=False)
    for version, expected in ((1, first), (2, model.state_dict())):
        reader.fetch()
        assert reader.version == version
        torch.testing.assert_close(follower.state_dict(), expected, rtol=0, atol=0)
        assert writer.flush(wait=True)


@on_each_device
@pytest.mark.parametrize("reader_can_map", [True, False])
def test_weights_skip_the_host_unless_a_reader_cannot_map_them(reader_can_map, device, monkeypatch):
    def refuse(*_):
        raise OSError("not allowed")

    if device == "cpu":
        memory = []
        monkeypatch.setattr(cuda_ipc, "share", lambda x: memory.append(x) or b"1" * 88)
        monkeypatch.setattr(cuda_ipc, "open_shared", lambda *_: memory[0])
    if not reader_can_map:
        monkeypatch.setattr(cuda_ipc, "open_shared", refuse)
    model, follower = (build()[1].to(device) for _ in range(2))
    weights = Weights(weights_layout(model))
    writer, reader = WeightSync(model, weights, staged=True), WeightSync(follower, weights, staged=True)
    writer.keep_on_device()
    for version in range(4):
        model.value_head.bias.fill_(version)
        writer.publish(version)
        expected = copy.deepcopy(model.state_dict())
        model.value_head.bias.fill_(-1)
        if version == 3:
            writer.publish(4, wait=False)  # unfinished, so it must not show
        reader.fetch()
        assert reader.version == version
        torch.testing.assert_close(follower.state_dict(), expected, rtol=0, atol=0)
    assert weights["value_head.bias"] == (0 if reader_can_map else 3)


@on_each_device
def test_an_upload_arrives_before_it_is_read(device):
    upload, device = Uploader(torch.device(device)), torch.device(device)
    sums = [upload({"x": host_tensor((2**22,), torch.int64, device).fill_(i)})["x"].sum() for i in range(8)]
    assert [int(x) for x in sums] == [i * 2**22 for i in range(8)]
