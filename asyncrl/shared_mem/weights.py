"""The snapshot through which a policy's weights go from the learner to the actors."""

import fcntl
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np

from asyncrl.core.trajectory import FieldSpec
from asyncrl.shared_mem.arrays import SharedArrays

_VERSION = "/version"


class Weights:
    def __init__(self, layout: Mapping[str, FieldSpec]) -> None:
        self._shared = SharedArrays({**layout, _VERSION: FieldSpec((1,), "int64")})
        self._shared[_VERSION][0] = -1

    def __getitem__(self, name: str) -> np.ndarray:
        """One array of the snapshot. Access it only within `writing` or `reading`."""
        return self._shared[name]

    @property
    def version(self) -> int:
        """The learner's update count at the snapshot, or -1 before the first is published."""
        return int(self._shared[_VERSION][0])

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
