"""The learner's weights on their way to central inference, without leaving the GPU."""

import torch
from torch import Tensor

from asyncrl.shared_mem.weights import Weights
from asyncrl.system import cuda_ipc
from asyncrl.system.transfers import CudaEvent

_ALIGNMENT = 256


class DeviceSnapshots:
    """Two copies of the weights in shared GPU memory. Readers use one while the learner writes the other.

    `Weights.device` says which is current, and holds the memory's handle. The snapshot's lock guards both.
    """

    def __init__(self, weights: Weights, like: list[Tensor], device: torch.device, create: bool) -> None:
        """`like` has each tensor's size and type. Raises OSError if the memory cannot be shared."""
        self._state, self._device = weights.device, device
        sizes = [-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for x in like]
        if create:
            memory = torch.zeros(2 * sum(sizes), dtype=torch.uint8, device=device)
            self._state.handle[:] = list(cuda_ipc.share(memory))
        else:
            memory = cuda_ipc.open_shared(self._state.handle.tobytes(), 2 * sum(sizes), device)
        self._copies = [
            [part[: x.nbytes].view(x.dtype) for part, x in zip(half.split(sizes), like, strict=True)]
            for half in memory.chunk(2)
        ]

    def write(self, tensors: list[Tensor]) -> None:
        """Queue a copy into the spare snapshot."""
        torch._foreach_copy_(self._copies[1 - self._state.current[0]], tensors)

    def swap(self) -> None:
        """Call this with the lock held, once that copy is complete."""
        self._state.current[0] ^= 1

    def read(self, tensors: list[Tensor]) -> None:
        """Call this with the lock held."""
        # One by one, since some versions of torch's batched copy give every target the first one's type.
        for target, source in zip(tensors, self._copies[self._state.current[0]], strict=True):
            target.copy_(source)
        CudaEvent(self._device).wait()
