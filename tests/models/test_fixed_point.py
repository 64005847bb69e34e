"""int16 against fp32, which test_models.py checks against torch's own layers."""

import copy
import functools
import os

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import QUICK, command, flags, make_config, random_trajectory, read_json
from torch import nn
from torch.nn import functional

from asyncrl.config.context import Hardware
from asyncrl.core.spaces import Spaces
from asyncrl.core.trajectory import STATE
from asyncrl.learners.base import make_algorithm
from asyncrl.models.kernels import compiler, fixed_point, int16_convnet
from asyncrl.models.kernels.compiler import why_unavailable
from asyncrl.models.kernels.fixed_point import ACTIVATIONS, Int16Matmul
from asyncrl.models.pixels import Preprocessing
from asyncrl.system import machine
from asyncrl.system.threads import torch_threads

pytestmark = pytest.mark.skipif(why_unavailable() is not None, reason=str(why_unavailable()))

LAYER_TOLERANCE, NETWORK_TOLERANCE, RELU_GRADIENT_TOLERANCE = 2e-3, 5e-3, 0.08
"""Relative L2 errors, as docs/performance.md states them. Rounding switches a few ReLUs near 0 on or off."""


def error(rounded, exact):
    return float((rounded - exact).detach().norm() / exact.detach().norm())


def with_gradients(function, inputs):
    y = function()
    return y, *torch.autograd.grad(y, inputs, torch.randn(y.shape, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(1, 16, 16), (7, 48, 32), (301, 2304, 48)])
def test_a_dense_matmul_and_its_gradients(activation, batch, inputs, outputs):
    x, matrix, bias = torch.randn(batch, inputs), torch.randn(inputs, outputs) / inputs**0.5, torch.randn(outputs)
    leaves = [leaf.requires_grad_() for leaf in (x, matrix, bias)]
    y, *gradients = with_gradients(lambda: Int16Matmul(matrix, bias, activation)(x), leaves)
    assert error(y, activation()(x @ matrix + bias)) < LAYER_TOLERANCE
    activate = (lambda sums: sums * (y > 0)) if activation is nn.ReLU else activation()
    _, *exact = with_gradients(lambda: activate(x @ matrix + bias), leaves)
    assert max(map(error, gradients, exact)) < LAYER_TOLERANCE


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("count", "planar", "pooled"), [(1, False, False), (5, True, False), (38, False, False), (5, True, True)]
)
def test_convolutions_and_their_gradients(count, planar, pooled, threads):
    layers = [nn.Conv2d(3, 16, 8, 4), nn.ELU(), nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.Conv2d(32, 16, 3), nn.ELU()]
    layers += [nn.MaxPool2d(3, 2, 1)] * pooled
    plain, pixels = nn.Sequential(*layers), torch.randint(256, (count, 3, 41, 59), dtype=torch.uint8)
    assert int16_convnet.is_supported(layers, (3, 41, 59), planar)

    def rounded():
        x = int16_convnet.flat_pixels(pixels, planar)
        for stage in int16_convnet.stages(layers, (3, 41, 59), planar, Preprocessing(64, 48)):
            x = stage(x)
        return x

    weights = list(plain.parameters())
    exact = with_gradients(lambda: plain((pixels - 64.0) / 48).permute(0, 2, 3, 1).flatten(1), weights)
    with torch_threads(threads):
        assert max(map(error, with_gradients(rounded, weights), exact)) < NETWORK_TOLERANCE


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("pattern", ["equal", "one"])
def test_operands_that_point_the_same_way_do_not_overflow(pattern, size):
    taps = fixed_point.MAX_SUM_TERMS
    line = torch.ones(taps) if pattern == "equal" else functional.one_hot(torch.tensor(5), taps).float()
    x, matrix = size * line.repeat(300, 1), line[:, None].repeat(1, 16)
    matmul, grad_y = Int16Matmul(matrix, torch.zeros(16)), torch.ones(300, 16)
    grad_x, grad_matrix, _ = matmul.backward(x, None, grad_y, needs_grad_x=True)
    for rounded, exact in ((matmul(x), x @ matrix), (grad_x, grad_y @ matrix.t()), (grad_matrix, x.t() @ grad_y)):
        assert error(rounded.double(), exact.double()) < LAYER_TOLERANCE
    white = torch.full((2, taps), 255, dtype=torch.uint8)
    assert error(matmul(white), white.float() @ matrix) < LAYER_TOLERANCE


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_is_not_rounded_away_and_zeros_stay_zeros(activation):
    x, matrix = torch.randn(3, 32), torch.randn(32, 16)
    x[0, 3], x[1] = np.nan, 0
    matmul = Int16Matmul(matrix, torch.zeros(16), activation)
    y = matmul(x)
    assert y[0].isnan().all() and not y[1].any() and y[2].isfinite().all()
    for bad in (np.nan, np.inf):
        grad_y = torch.zeros(1, 16).index_fill_(1, y[2].argmax(), bad)
        assert not any(
            gradient.isfinite().all() for gradient in matmul.backward(x[2:], y[2:], grad_y, needs_grad_x=True)
        )


@pytest.mark.parametrize(
    ("observations", "settings", "tolerance"),
    [
        (Box(0, 255, (72, 128, 3), np.uint8), {"nonlinearity": "elu", "use_rnn": True}, NETWORK_TOLERANCE),
        (Box(0, 255, (4, 42, 42), np.uint8), {"use_rnn": True, "rnn_type": "lstm"}, RELU_GRADIENT_TOLERANCE),
        (Box(0, 255, (4, 42, 42), np.uint8), {"nonlinearity": "elu", "motion_gain": 6}, NETWORK_TOLERANCE),
        (
            Box(0, 255, (72, 128, 3), np.uint8),
            {"nonlinearity": "elu", "color_gain": 4, "patch_mean_gain": 0.1},
            NETWORK_TOLERANCE,
        ),
        (Box(0, 255, (2, 20, 20, 3), np.uint8), {"layer_norm": True, "nonlinearity": "tanh"}, NETWORK_TOLERANCE),
        (
            Box(-1, 1, (5,)),
            {"nonlinearity": "tanh", "use_rnn": True, "use_prev_action_reward": True},
            NETWORK_TOLERANCE,
        ),
    ],
)
def test_a_whole_network_acts_and_learns_as_in_fp32(observations, settings, tolerance):
    algorithm = make_algorithm(make_config("pixels", **settings), Spaces(observations, Discrete(3)))
    model = algorithm.build_model()
    timesteps = {name: torch.from_numpy(x) for name, x in random_trajectory(algorithm, model, 7).items()}
    state, results = timesteps.pop(STATE), []
    for precision in ("int16", "fp32"):
        trained = copy.deepcopy(model).place("cpu", precision, trainable=True)
        acting = copy.deepcopy(model).place("cpu", precision, trainable=False)(timesteps, state)
        _, *gradients = with_gradients(
            lambda: torch.cat([x.flatten() for x in trained(timesteps, state)]),  # noqa: B023
            [*trained.parameters()],
        )
        results.append((acting, gradients))
    assert 0 < max(map(error, results[0][0], results[1][0])) < NETWORK_TOLERANCE
    assert 0 < max(map(error, results[0][1], results[1][1])) < tolerance


def test_an_actor_rounds_its_weights_again_when_they_change():
    algorithm = make_algorithm(
        make_config("pixels", use_rnn=True), Spaces(Box(0, 255, (40, 40), np.uint8), Discrete(3))
    )
    actor, other = algorithm.build_model().place("cpu", "int16", trainable=False), algorithm.build_model()
    timesteps = {name: torch.from_numpy(x) for name, x in random_trajectory(algorithm, actor, 2).items()}
    actor.load_state_dict(other.state_dict())
    assert error(actor(timesteps, timesteps[STATE])[1], other(timesteps, timesteps[STATE])[1]) < NETWORK_TOLERANCE


def test_auto_is_int16_for_images():
    avx2 = Hardware(2, "cpu", bf16=False, int16=True)
    chosen = [make_config(family, avx2, num_envs=n).precision for family in ("atari", "discrete") for n in (32, 256)]
    assert chosen == ["int16", "int16", "fp32", "fp32"]


def test_with_bf16_too_auto_is_int16_only_where_it_covers_the_convolutions():
    both = Hardware(2, "cpu", bf16=True, int16=True)
    cases = {}, {"algo": "dqn"}, {"learner_threads": 2}, {"encoder_conv_architecture": "resnet_impala"}
    assert [make_config("atari", both, **case).precision for case in cases] == ["int16", "int16", "int16", "bf16"]


@pytest.mark.parametrize("lacking", [["avx512_vnni"], ["avx512bw", "avx512_vnni"]], ids=["avx512", "avx2"])
@pytest.mark.parametrize("outputs", [16, 32, 80])
def test_an_older_cpus_kernel_gives_the_same(lacking, outputs, monkeypatch):
    if lacking[0] not in machine.cpu_flags():
        pytest.skip(f"needs {lacking[0]}")
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((23, 48), (48, outputs), (outputs,))]

    def results():
        return with_gradients(lambda: Int16Matmul(*leaves[1:], nn.ELU)(leaves[0]), leaves)

    wide, without = results(), machine.cpu_flags() - set(lacking)
    monkeypatch.setattr(machine, "cpu_flags", lambda: without)
    monkeypatch.setattr(compiler, "_load", functools.cache(compiler._load.__wrapped__))
    torch.testing.assert_close(results(), wide)


@pytest.mark.parametrize(("compiler", "precision"), [("no-such-compiler", "fp32"), ("", "int16")])
def test_a_run_falls_back_without_a_compiler_and_needs_no_cache(compiler, precision):
    arguments = flags(**QUICK, env="toy_image", precision="int16", experiment="run", train_for_steps=64)
    done = command("train", *arguments, env=os.environ | {"CC": compiler, "XDG_CACHE_HOME": os.devnull})
    assert (done.returncode, read_json("train_dir/run/config.json")["precision"]) == (0, precision)
    assert ("needs a C compiler" in done.stdout) == (precision == "fp32")
