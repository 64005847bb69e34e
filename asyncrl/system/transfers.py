"""Asynchronous copies between the host and a GPU. On any other device they are plain copies."""

from collections.abc import Mapping

import torch
from torch import Tensor


def host_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory, pinned if `device` is a GPU so that copies can be asynchronous."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


def copy(to: Tensor, source: Tensor) -> None:
    """A copy between a `host_tensor` and a GPU is complete only once a later `CudaEvent` is reached."""
    to.copy_(source, non_blocking=to.is_cuda or source.is_cuda)


def upload(x: Tensor, device: torch.device) -> Tensor:
    """x on the device. A copy from pageable memory would wait for all the work that is queued there."""
    return x.pin_memory().to(device, non_blocking=True) if x.is_cpu and device.type == "cuda" else x.to(device)


def download(x: Tensor) -> Tensor:
    """A copy of x on the host, which is complete once a later `CudaEvent` is reached."""
    copy(host := host_tensor(x.shape, x.dtype, x.device), x)
    return host


class CudaEvent:
    """Marks the end of the work queued on a device so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(blocking=True)  # waiting on a non-blocking event spins a core
            self._event.record(torch.cuda.current_stream(device))

    def reached(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


class Uploader:
    """Copies on a separate stream, so that a batch is uploaded while the previous update still runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self._stream is None:
            return {name: x.to(self._device) for name, x in tensors.items()}
        main = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            uploaded = {name: x.to(self._device, non_blocking=True) for name, x in tensors.items()}
        main.wait_stream(self._stream)
        for x in uploaded.values():
            x.record_stream(main)  # or its memory could be reused while an update still reads it
        return uploaded
