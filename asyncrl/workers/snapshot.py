"""Copying a model's parameters and statistics to and from the shared snapshot."""

import torch
from torch import Tensor, nn

from asyncrl.shared_mem.weights import Weights
from asyncrl.trajectory import Column


def snapshot_layout(model: nn.Module) -> dict[str, Column]:
    return {name: Column((x.numel(),), str(x.dtype).removeprefix("torch.")) for name, x in model.state_dict().items()}


class Snapshot:
    """Ties one model to the shared weights. Every process lays a tensor out alike, so each copy is a straight one."""

    def __init__(self, model: nn.Module, weights: Weights) -> None:
        self.version = -1
        self._weights = weights
        tensors = model.state_dict()
        self._pairs: list[tuple[Tensor, Tensor]] = [
            (x.as_strided((x.numel(),), (1,)), torch.from_numpy(weights[name])) for name, x in tensors.items()
        ]

    def publish(self, version: int) -> None:
        # Waiting for the device happens before the lock is taken.
        staged = [(own.cpu(), shared) for own, shared in self._pairs]
        with self._weights.writing(version):
            for own, shared in staged:
                shared.copy_(own)

    def fetch(self) -> None:
        """Take newer weights, if there are any and the learner is not writing them just now."""
        if self._weights.version == self.version:
            return
        with self._weights.reading(wait=self.version < 0) as free:
            if free:
                for own, shared in self._pairs:
                    own.copy_(shared)
                self.version = self._weights.version
