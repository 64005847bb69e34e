"""A transformer layer that attends to the last few timesteps of the episode."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from asyncrl.models.cores import Core
from asyncrl.models.layers import dense

_MAX_HEADS = 4
_BIAS_GAIN = 16.0
"""A head that picks one timestep needs a bias of several units, which RL's learning rates would reach too slowly."""
_MASKED_SCORE = -1e9


class Transformer(Core):
    """Attention and an MLP, each with a residual connection and then layer norm (Vaswani et al. 2017).

    Each head has a learnt bias for each distance. The heads share their keys and values (Shazeer 2019), which keeps
    the state small: for each of the last `window - 1` timesteps, its key, its value, and 1 if it is of this episode.
    """

    def __init__(self, inputs: int, size: int, window: int) -> None:
        self._heads, self._window = math.gcd(size, _MAX_HEADS), window
        self._head_size = size // self._heads
        super().__init__(size, state_size=(window - 1) * (2 * self._head_size + 1))
        self.from_input = dense(inputs, size, 1.0)
        self.query = dense(size, size, 0.1)
        self.key_value = dense(size, 2 * self._head_size, 1.0)
        self.distance_bias = nn.Parameter(torch.zeros(self._heads * window))
        self.from_heads = dense(size, size, 1.0)
        self.hidden = dense(size, size, 2**0.5)
        self.output = dense(size, size, 0.5)

    def use_fixed_point(self, frozen: bool) -> None:
        for layer in (self.from_input, self.from_heads, self.hidden, self.output):
            layer.use_fixed_point(frozen)

    def forward(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        x = self.from_input(features).float()
        attended, state = self._attend(x, first.t(), state.unflatten(1, (self._window - 1, -1)))
        x = functional.layer_norm(x + self.from_heads(attended), [self.size])
        return functional.layer_norm(x + self.output(self.hidden(x).relu()), [self.size]), state.flatten(1)

    def _attend(self, x: Tensor, first: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """x is [T, B, size], `first` [B, T] and `memory` [B, window - 1, 2 * head_size + 1]."""
        length, heads, window = x.shape[0], self._heads, self._window
        entries = torch.cat((memory[..., :-1], self.key_value(x).float().transpose(0, 1)), 1)
        episodes = torch.cat((torch.where(memory[..., -1] > 0.5, 0, -1), first.long().cumsum(1)), 1)
        positions = torch.arange(window - 1 + length, device=x.device)
        distance = positions[window - 1 :, None] - positions
        visible = (episodes[:, window - 1 :, None] == episodes[:, None]) & (distance >= 0) & (distance < window)
        bias = self.distance_bias.float().view(heads, window).index_select(1, distance.clamp(0, window - 1).flatten())

        keys, values = entries.chunk(2, -1)
        queries = self.query(x).unflatten(2, (heads, -1)).permute(1, 2, 0, 3).flatten(1, 2)
        scores = torch.bmm(queries, keys.transpose(1, 2)).float().unflatten(1, (heads, length))
        scores = torch.add(_BIAS_GAIN * bias.view(heads, length, -1), scores, alpha=self._head_size**-0.5)
        weights = torch.where(visible.unsqueeze(1), scores, _MASKED_SCORE).softmax(-1)
        attended = torch.bmm(weights.flatten(1, 2), values).unflatten(1, (heads, length)).permute(2, 0, 1, 3)

        current = (episodes[:, length:] == episodes[:, -1:]).unsqueeze(-1)
        return attended.flatten(2), torch.cat((torch.where(current, entries[:, length:], 0), current.float()), -1)
