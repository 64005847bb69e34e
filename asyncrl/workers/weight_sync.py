"""Copying a model's parameters and statistics to and from the shared snapshot."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asyncrl.core.trajectory import FieldSpec
from asyncrl.shared_mem.weights import Weights
from asyncrl.system.transfers import CudaEvent, copy, host_tensor
from asyncrl.workers.device_weights import DeviceSnapshots

logger = logging.getLogger(__name__)


def weights_layout(model: nn.Module) -> dict[str, FieldSpec]:
    return {
        name: FieldSpec((x.numel(),), str(x.dtype).removeprefix("torch.")) for name, x in model.state_dict().items()
    }


class WeightSync:
    """Syncs one model with the shared weights. All processes use the same tensor layouts, so each copy is flat.

    A GPU's weights are `staged` in pinned memory, so that no process holds the lock while waiting for the device.
    If all the readers are on that GPU, `keep_on_device` makes the weights skip the host.
    """

    def __init__(self, model: nn.Module, weights: Weights, staged: bool | None = None) -> None:
        self.version = -1
        self._weights, self._device, self._state = weights, next(model.parameters()).device, weights.device
        tensors = model.state_dict()
        self._local = [x.as_strided((x.numel(),), (1,)) for x in tensors.values()]
        self._shared = [torch.from_numpy(weights[name]) for name in tensors]
        self._host = self._local
        if self._device.type == "cuda" if staged is None else staged:
            self._host = [host_tensor(x.shape, x.dtype, self._device) for x in self._shared]
        self._on_device: DeviceSnapshots | None = None
        self._pending: _Pending | None = None

    def keep_on_device(self) -> None:
        """For the learner, before it first publishes."""
        self._on_device = self._device_snapshots(create=True)

    def publish(self, version: int, wait: bool = True) -> None:
        """Write the model's weights to shared memory. Without `wait`, a later `flush` writes staged weights."""
        self.flush(wait=True)
        to_host = not self._on_device or self._weights.version < 0 or bool(self._state.host_wanted[0])
        if self._on_device:
            self._on_device.write(self._local)
        if to_host:
            _copy_all(self._host, self._local)
        self._pending = _Pending(version, to_host, CudaEvent(self._device))
        if wait or self._host is self._local:
            self.flush(wait=True)

    def flush(self, wait: bool = False) -> bool:
        """Finish publishing, if the device is ready. Returns whether nothing is left to publish."""
        if self._pending and (wait or self._pending.copied.reached()):
            (version, to_host, copied), self._pending = self._pending, None
            copied.wait()
            with self._weights.writing(version):
                if self._on_device:
                    self._on_device.swap()
                if to_host:
                    _copy_all(self._shared, self._host)
                    self._state.host_version[0] = version
        return not self._pending

    def fetch(self) -> None:
        """Take newer weights, if there are any and the learner is not writing them just now."""
        if self._weights.version == self.version:
            return
        with self._weights.reading(wait=self.version < 0) as acquired:
            if not acquired:
                return
            if self.version < 0 and self._state.handle.any():
                self._on_device = self._device_snapshots(create=False)
            if self._on_device:
                self._on_device.read(self._local)
                self.version = self._weights.version
                return
            _copy_all(self._host, self._shared)
            self.version = int(self._state.host_version[0])
        _copy_all(self._local, self._host)  # the forward pass that follows waits for this

    def _device_snapshots(self, create: bool) -> DeviceSnapshots | None:
        try:
            return DeviceSnapshots(self._weights, self._shared, self._device, create)
        except (OSError, RuntimeError) as error:
            self._state.host_wanted[0] = True
            logger.info(f"Weights pass through the host, since processes cannot share GPU memory here: {error}.")
            return None


class _Pending(NamedTuple):
    version: int
    to_host: bool
    copied: CudaEvent


def _copy_all(target: list[Tensor], source: list[Tensor]) -> None:
    if target is not source:
        for pair in zip(target, source, strict=True):
            copy(*pair)
