"""GPU memory that several processes map, through the CUDA driver.

torch's own sharing keeps reference counts in /dev/shm, which a killed process would leave behind.
"""

import ctypes
import os
import struct
from types import SimpleNamespace

import torch
from torch import Tensor

_HANDLE = struct.Struct("64s3Q")
"""The driver's handle of an allocation, the owner's process id, the address there, and the offset in the allocation."""
_LAZY_ENABLE_PEER_ACCESS = 1


class _DriverHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def share(memory: Tensor) -> bytes:
    """A handle for `open_shared`. Raises OSError where the system does not allow sharing."""
    base, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), _DriverHandle()
    with torch.cuda.device(memory.device):
        torch.cuda.synchronize()  # makes the device's context current
        _call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(memory.data_ptr()))
        _call("cuIpcGetMemHandle", ctypes.byref(handle), base)
    return _HANDLE.pack(bytes(handle), os.getpid(), memory.data_ptr(), memory.data_ptr() - base.value)


def open_shared(shared: bytes, nbytes: int, device: torch.device) -> Tensor:
    """The memory as bytes. It stays mapped until this process ends."""
    handle, owner, address, offset = _HANDLE.unpack(shared)
    with torch.cuda.device(device):
        if owner != os.getpid():
            torch.cuda.synchronize()
            base, handle = ctypes.c_uint64(), _DriverHandle.from_buffer_copy(handle)
            _call("cuIpcOpenMemHandle_v2", ctypes.byref(base), handle, _LAZY_ENABLE_PEER_ACCESS)
            address = base.value + offset
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "strides": None, "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def _call(name: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise OSError(f"{name} failed with CUDA error {status}")
