"""A dense layer with factorised noise on its weights (Fortunato et al. 2018)."""

import torch
from torch import Tensor, nn

from asyncrl.models.kernels.wide_linear import linear


class NoisyLinear(nn.Module):
    """The noise changes only in `draw`, and is left out in evaluation mode."""

    noise: Tensor

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__()
        self._sizes, bound = [inputs, outputs], inputs**-0.5
        # Transposed in memory, as in `dense`.
        self.weight = nn.Parameter(torch.empty(inputs, outputs).uniform_(-bound, bound).t())
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma * bound))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma * bound))
        self.register_buffer("noise", torch.zeros(inputs + outputs), persistent=False)

    def draw(self, generator: torch.Generator | None) -> None:
        normal = torch.randn(self.noise.shape, generator=generator, device=self.noise.device)
        torch.mul(normal.abs().sqrt_(), normal.sign(), out=self.noise)

    def forward(self, x: Tensor) -> Tensor:
        mean = linear(x, self.weight, self.bias)
        if not self.training:
            return mean
        # The noise is an outer product, so it can scale the inputs and outputs, and no noisy matrix is ever made.
        input_noise, output_noise = self.noise.split(self._sizes)
        return torch.addcmul(mean, linear(x * input_noise, self.weight_sigma, self.bias_sigma), output_noise)
