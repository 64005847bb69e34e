"""Copying a model's parameters and statistics to and from the shared snapshot."""

import torch
from torch import Tensor, nn

from asyncrl.core.trajectory import FieldSpec
from asyncrl.shared_mem.weights import Weights
from asyncrl.system.transfers import CudaEvent, copy, host_tensor


def weights_layout(model: nn.Module) -> dict[str, FieldSpec]:
    return {
        name: FieldSpec((x.numel(),), str(x.dtype).removeprefix("torch.")) for name, x in model.state_dict().items()
    }


class WeightSync:
    """Ties one model to the shared weights. Every process lays a tensor out alike, so each copy is a straight one.

    A GPU's weights are `staged` in pinned memory, so that nobody holds the lock while waiting for the device.
    """

    def __init__(self, model: nn.Module, weights: Weights, staged: bool | None = None) -> None:
        self.version = -1
        self._weights, self._device = weights, next(model.parameters()).device
        tensors = model.state_dict()
        self._own = [x.as_strided((x.numel(),), (1,)) for x in tensors.values()]
        self._shared = [torch.from_numpy(weights[name]) for name in tensors]
        self._host = self._own
        if self._device.type == "cuda" if staged is None else staged:
            self._host = [host_tensor(x.shape, x.dtype, self._device) for x in self._shared]
        self._under_way: tuple[int, CudaEvent] | None = None

    def publish(self, version: int, wait: bool = True) -> None:
        """Without `wait`, staged weights go out in a later `settle`."""
        self.settle(wait=True)
        _copy_all(self._host, self._own)
        self._under_way = version, CudaEvent(self._device)
        if wait or self._host is self._own:
            self.settle(wait=True)

    def settle(self, wait: bool = False) -> bool:
        """Finish publishing, if the device is ready. The result is whether nothing is left to do."""
        if self._under_way and (wait or self._under_way[1].reached()):
            (version, mark), self._under_way = self._under_way, None
            mark.wait()
            with self._weights.writing(version):
                _copy_all(self._shared, self._host)
        return not self._under_way

    def fetch(self) -> None:
        """Take newer weights, if there are any and the learner is not writing them just now."""
        if self._weights.version == self.version:
            return
        with self._weights.reading(wait=self.version < 0) as free:
            if not free:
                return
            _copy_all(self._host, self._shared)
            self.version = self._weights.version
        _copy_all(self._own, self._host)  # the forward pass that follows waits for this


def _copy_all(to: list[Tensor], source: list[Tensor]) -> None:
    if to is not source:
        for pair in zip(to, source, strict=True):
            copy(*pair)
