"""The snapshot through which a policy's weights go from the learner to the actors."""

import fcntl
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from asyncrl.core.trajectory import FieldSpec
from asyncrl.shared_mem.arrays import SharedArrays

_VERSION = "/version"
_HANDLE_BYTES = 88


class DeviceState(NamedTuple):
    """Shared arrays that describe the snapshots on the GPU, if the learner keeps any."""

    handle: np.ndarray
    """All 0 if there are none."""
    current: np.ndarray
    host_wanted: np.ndarray
    """Set by a reader that cannot map them."""
    host_version: np.ndarray
    """The version in the host's snapshot, which is otherwise written only once."""


class Weights:
    def __init__(self, layout: Mapping[str, FieldSpec]) -> None:
        counters = dict.fromkeys((_VERSION, *(f"/{name}" for name in DeviceState._fields)), FieldSpec((1,), "int64"))
        self._shared = SharedArrays({**layout, **counters, "/handle": FieldSpec((_HANDLE_BYTES,), "uint8")})
        self._shared[_VERSION][0] = -1

    def __getitem__(self, name: str) -> np.ndarray:
        """One array of the snapshot. Access it only within `writing` or `reading`."""
        return self._shared[name]

    @property
    def version(self) -> int:
        """The learner's update count at the snapshot, or -1 before the first is published."""
        return int(self._shared[_VERSION][0])

    @property
    def device(self) -> DeviceState:
        return DeviceState(*(self._shared[f"/{name}"] for name in DeviceState._fields))

    @contextmanager
    def writing(self, version: int) -> Iterator[None]:
        with self._shared.locked():
            yield
            self._shared[_VERSION][0] = version

    @contextmanager
    def reading(self, wait: bool) -> Iterator[bool]:
        """Yields False if the learner is writing and `wait` is off. The reader then keeps the weights it has."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._shared.locked(fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB)))
                acquired = True
            except (BlockingIOError, PermissionError):
                acquired = False
            yield acquired
