"""The SOAP optimiser, against a literal version and on a problem that it is made for."""

import copy
import math
import multiprocessing

import numpy as np
import pytest
import torch
from helpers import make_config
from torch import nn

from asyncrl.learners.communicator import HogwildCommunicator
from asyncrl.learners.optim import make_optimizer
from asyncrl.shared_mem.arrays import SharedArrays


def optimiser(model, **settings):
    return make_optimizer(model, make_config(**{"optimizer": "soap", "max_grad_norm": 0} | settings))


def literal_steps(gradients, max_side, every, beta1=0.9, beta2=0.999, eps=1e-6):
    """Each step's direction, with the first moment kept unrotated as in the paper."""
    shape = gradients[0].shape
    first, second = np.zeros(shape), np.zeros(shape)
    covariances, axes = [np.zeros((n, n)) for n in shape], [np.eye(n) for n in shape]
    for t, g in enumerate(gradients, 1):
        refreshes = t % every == 0 or t in (2, 4, 8, 16)
        for side, c in enumerate(covariances):
            if c.any() and len(c) <= max_side and refreshes:
                order = np.argsort(-np.diag(axes[side].T @ c @ axes[side]))
                second, axes[side] = second.take(order, side), np.linalg.qr(c @ axes[side][:, order])[0]
        if t < 20 or t % max(every // 10, 1) == 0:
            covariances = [0.98 * c + 0.02 * x for c, x in zip(covariances, (g @ g.T, g.T @ g), strict=True)]
        left, right = axes
        if refreshes:
            bound = 3 * (1 - beta1) / math.sqrt(1 - beta2) * np.sqrt(second)
            first = left @ np.clip(left.T @ first @ right, -bound, bound) @ right.T
        first = beta1 * first + (1 - beta1) * g
        second = beta2 * second + (1 - beta2) * (left.T @ g @ right) ** 2
        yield left @ (left.T @ first @ right / (1 - beta1**t) / (np.sqrt(second / (1 - beta2**t)) + eps)) @ right.T


def transposed():
    layer = nn.Linear(4, 3, bias=False)
    layer.weight = nn.Parameter(torch.zeros(4, 3).t())
    return layer


LAYERS = {
    "dense": lambda: nn.Linear(4, 3, bias=False),
    "transposed": transposed,
    "convolution": lambda: nn.Conv2d(2, 3, (1, 2), bias=False),
    "channels_last": lambda: nn.Conv2d(2, 3, (1, 2), bias=False).to(memory_format=torch.channels_last),
}


def gradients(count):
    return np.random.default_rng(0).normal(size=(count, 3, 4)) * [1, 2, 3, 4]


def step(layer, optimizer, gradient):
    before = layer.weight.detach().clone()
    layer.weight.grad.copy_(torch.tensor(gradient).view_as(before))
    optimizer.step(0.1)
    return (before - layer.weight.detach()).flatten(1).numpy() / 0.1


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("max_side", "every"), [(4, 20), (4, 3), (3, 20), (1, 20)])
def test_soap_matches_the_literal_formula_and_skips_a_nan(layer, max_side, every):
    model = LAYERS[layer]()
    optimizer = optimiser(model, soap_max_side=max_side, soap_refresh_every=every, adam_beta2=0.999, adam_eps=1e-6)
    for g, expected in zip(gradients(45), literal_steps(gradients(45), max_side, every), strict=True):
        assert not step(model, optimizer, g * math.nan).any()
        np.testing.assert_allclose(step(model, optimizer, g), expected, atol=2e-3)


def test_saved_state_loads_into_another_memory_layout():
    old, new = LAYERS["convolution"](), LAYERS["channels_last"]()
    saved, loaded = optimiser(old), optimiser(new)
    for g in gradients(45)[:30]:
        step(old, saved, g)
    loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
    for g in gradients(45)[30:]:
        np.testing.assert_allclose(step(new, loaded, g), step(old, saved, g), atol=1e-5)


@pytest.mark.parametrize("scale", [0, 1e-25, 1e15])
def test_idle_units_and_extreme_gradients_leave_the_axes_orthogonal(scale):
    model = LAYERS["dense"]()
    optimizer = optimiser(model)
    for g in gradients(45):
        assert np.isfinite(step(model, optimizer, g * scale * [1, 0, 1, 0])).all()
    axes = optimizer.state_dict()["axes 1 weight"]
    torch.testing.assert_close(axes.T @ axes, torch.eye(4))


def test_a_refresh_never_makes_a_step_far_longer_than_adams():
    """As in a ReLU layer on images: only its outputs are rotated, and each input is active for few of them."""
    model, random = nn.Linear(64, 8, bias=False), np.random.default_rng(0)
    optimizer = optimiser(model, soap_max_side=8, adam_beta2=0.99, adam_eps=1e-8)
    for _ in range(40):
        direction = step(model, optimizer, random.normal(size=(8, 64)) * (random.random((8, 64)) < 0.1))
        assert np.linalg.norm(direction, axis=0).max() < 3 * math.sqrt(8)


def test_soap_fits_correlated_inputs_far_closer_than_adam():
    random = torch.Generator().manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(16, 16, generator=random)).Q * torch.logspace(0, -1.5, 16)[:, None]
    inputs, truth = torch.randn(300, 64, 16, generator=random) @ mixing, torch.randn(4, 16, generator=random) / 4

    def error(name):
        model = nn.Linear(16, 4, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = optimiser(model, optimizer=name, adam_eps=1e-12, adam_beta2=0.99)
        for x in inputs:
            (model(x) - x @ truth.T).square().mean().backward()
            optimizer.step(0.01)
        return (model.weight - truth).norm()

    assert error("soap") < error("adam") / 2


def replica(shared, initializes, steps, start=None):
    """Every gradient is the same, so the order of the replicas' steps cannot matter."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, communicator = nn.Linear(128, 128), HogwildCommunicator(shared.arrays, shared.locked, initializes)
    communicator.join(model, optimizer := optimiser(model, soap_refresh_every=2))
    gradient = torch.randn_like(optimizer.gradient)
    if start:
        start.wait(60)
    for _ in range(steps):
        optimizer.gradient.copy_(gradient)
        communicator.step(optimizer, 1e-3)


def test_replicas_that_share_it_take_whole_steps_in_turn():
    layout = HogwildCommunicator.layout(nn.Linear(128, 128), make_config(optimizer="soap"))
    alone, together, context = SharedArrays(layout), SharedArrays(layout), multiprocessing.get_context("spawn")
    replica(alone, True, 200)
    replica(together, True, 0)
    start = context.Barrier(2)
    other = context.Process(target=replica, args=(together, False, 100, start), daemon=True)
    other.start()
    replica(together, False, 100, start)
    other.join(60)
    assert other.exitcode == 0
    for name in layout:
        np.testing.assert_array_equal(together[name], alone[name], name)
