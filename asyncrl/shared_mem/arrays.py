"""Named arrays in anonymous shared memory, which cannot outlive its processes or fill /dev/shm."""

import fcntl
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from asyncrl.core.trajectory import FieldSpec

_CACHE_LINE = 64


class SharedArrays:
    """Zeroed arrays that a process receives as an argument when it starts."""

    def __init__(self, layout: Mapping[str, FieldSpec], inherited: Any = None) -> None:
        self._layout = dict(layout)
        offsets, size = {}, 0
        for name, spec in layout.items():
            offsets[name] = size
            size += -(-spec.nbytes // _CACHE_LINE) * _CACHE_LINE
        self.fd: int = inherited.detach() if inherited else _anonymous_file(size)
        os.set_inheritable(self.fd, False)
        weakref.finalize(self, os.close, self.fd)
        memory = mmap.mmap(self.fd, size)
        self.arrays = {
            name: np.frombuffer(memory, spec.dtype, math.prod(spec.shape), offsets[name]).reshape(spec.shape)
            for name, spec in layout.items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    @contextmanager
    def locked(self, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
        """A POSIX record lock on the backing file, which the kernel frees if its holder dies."""
        fcntl.lockf(self.fd, operation)
        try:
            yield
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedArrays, (self._layout, DupFd(self.fd))


def _anonymous_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("asyncrl")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, size)
    return fd
