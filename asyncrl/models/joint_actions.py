"""Several action heads as one choice among all their combinations."""

import itertools
import math

import torch
from torch import Tensor, nn

from asyncrl.ops.q_learning import ILLEGAL


class JointActions(nn.Module):
    heads: Tensor
    places: Tensor
    strides: Tensor

    def __init__(self, choices: tuple[int, ...]) -> None:
        super().__init__()
        self.count = math.prod(choices)
        heads = torch.tensor(list(itertools.product(*map(range, choices))))
        offsets = torch.tensor([0, *itertools.accumulate(choices[:-1])])
        strides = torch.tensor([math.prod(choices[i + 1 :]) for i in range(len(choices))])
        for name, table in {"heads": heads.float(), "places": heads + offsets, "strides": strides}.items():
            self.register_buffer(name, table, persistent=False)

    def split(self, joint: Tensor) -> Tensor:
        """[...] joint actions as action vectors [..., heads]."""
        return self.heads[joint]

    def join(self, actions: Tensor) -> Tensor:
        return (actions.long() * self.strides).sum(-1)

    def only_legal(self, values: Tensor, mask: Tensor | None) -> Tensor:
        """`ILLEGAL` in place of each value [..., count] for which the env's mask forbids the choice of any head."""
        return values if mask is None else torch.where(mask[..., self.places].all(-1), values, ILLEGAL)
