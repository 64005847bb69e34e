import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import make_config
from torch.nn import functional

from asyncrl.core.spaces import Spaces
from asyncrl.learners.base import make_algorithm
from asyncrl.models.spectral_norm import SpectralConv2d, largest_singular_value


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_estimate_is_within_a_hundredth_where_singular_values_lie_close_together(scale):
    torch.manual_seed(0)
    orthogonal = torch.nn.init.orthogonal_(torch.empty(64, 576))
    for noise in (0, 1e-3, 1e-2, 1):
        matrix = scale * (orthogonal + noise * torch.randn(64, 576))
        assert largest_singular_value(matrix).item() == pytest.approx(torch.linalg.svdvals(matrix)[0].item(), rel=0.01)


def test_the_output_and_the_gradient_are_those_of_the_exact_norm():
    torch.manual_seed(0)
    layer, images = SpectralConv2d(3, 4, 3, 1, 1), torch.randn(2, 3, 5, 5)
    exact = layer.weight / torch.linalg.svdvals(layer.weight.flatten(1))[0]
    outputs = layer(images), functional.conv2d(images, exact, layer.bias, padding=1)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sin().sum(), layer.weight) for x in outputs), atol=1e-4, rtol=1e-3
    )


def test_btrs_published_encoder_normalises_its_residual_branches_and_pools_to_6_by_6():
    config = make_config("atari", algo="btr", preset="reference")
    model = make_algorithm(config, Spaces(Box(0, 255, (4, 84, 84), np.uint8), Discrete(18))).empty_model()
    [encoder] = model.towers[0].encoder.images
    assert sum(isinstance(layer, SpectralConv2d) for layer in model.modules()) == 12
    assert encoder(torch.zeros(1, 4, 84, 84, dtype=torch.uint8)).shape == (1, 64 * 6 * 6) == (1, model.feature_size)
    maps = torch.randn(1, 64, 11, 11)
    assert torch.equal(encoder.convolutions[-1](maps), functional.adaptive_max_pool2d(maps, 6))


@pytest.mark.parametrize(("given", "epsilons"), [({}, (1, 0.01)), ({"epsilon_final": 0.05}, (1, 0.05))], ids=str)
def test_btrs_reference_takes_random_actions_although_it_is_noisy(given, epsilons):
    config = make_config("atari", algo="btr", preset="reference", **given)
    assert config.noisy and (config.epsilon_start, config.epsilon_final) == epsilons
