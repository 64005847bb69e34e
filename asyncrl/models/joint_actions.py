"""Several action heads as one choice among all their combinations."""

import itertools
import math

import torch
from torch import Tensor, nn

from asyncrl.ops.q_learning import ILLEGAL


class JointActions(nn.Module):
    heads: Tensor
    places: Tensor
    """[count, heads]: the index of each head's choice in the action mask."""
    strides: Tensor

    def __init__(self, choices: tuple[int, ...]) -> None:
        super().__init__()
        self.count, self._choices = math.prod(choices), sum(choices)
        heads = torch.tensor(list(itertools.product(*map(range, choices))))
        offsets = torch.tensor([0, *itertools.accumulate(choices[:-1])])
        strides = torch.tensor([math.prod(choices[i + 1 :]) for i in range(len(choices))])
        for name, buffer in {"heads": heads.float(), "places": heads + offsets, "strides": strides}.items():
            self.register_buffer(name, buffer, persistent=False)

    def split(self, joint: Tensor) -> Tensor:
        """Convert joint action indices [...] to action vectors [..., heads]."""
        return self.heads[joint]

    def join(self, actions: Tensor) -> Tensor:
        return (actions.long() * self.strides).sum(-1)

    def sum_by_choice(self, x: Tensor) -> Tensor:
        """For each choice of each head, the sum of x [..., count] over the joint actions that have it."""
        return x @ x.new_zeros(self.count, self._choices).scatter_(1, self.places, 1.0)

    def mask_illegal(self, values: Tensor, mask: Tensor | None) -> Tensor:
        """Replace each of `values` [..., count] with `ILLEGAL` if the env's mask forbids any head's choice."""
        return values if mask is None else torch.where(mask[..., self.places].all(-1), values, ILLEGAL)
