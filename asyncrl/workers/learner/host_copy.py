"""A recent checkpoint in host memory, for when the GPU no longer responds.

A collective that a lost rank never joins blocks the device, and with it every call that reads from the device.
"""

import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from asyncrl.core.errors import RunError
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints

_MIN_PERIOD_SEC, _MAX_TIME_FRACTION = 2.0, 0.005
_STUCK_SEC = 5.0
"""Well within the 30 s after which torchrun kills the ranks that are left."""


class HostCopy:
    """Holds the copy, which a thread saves if the learner is stuck. If it was only slow, the save is harmless."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._unsaved: Checkpoint | None = None
        self._due_at, self._busy_since = 0.0, math.inf
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._save_when_stuck, name="asyncrl host copy", daemon=True)
        self._thread.start()

    def due(self) -> bool:
        return time.monotonic() >= self._due_at

    def take(self, contents: Checkpoint) -> Checkpoint:
        """Copy `contents` to the host. The longer that takes, the later the next copy is due."""
        started = time.monotonic()
        copied = _on_host(contents)
        self._due_at = started + max((time.monotonic() - started) / _MAX_TIME_FRACTION, _MIN_PERIOD_SEC)
        return copied

    def keep(self, copied: Checkpoint) -> None:
        self._unsaved = copied

    def save(self) -> None:
        """Write the copy, unless a checkpoint is as new. The device is not used."""
        with self._lock:
            copied, self._unsaved = self._unsaved, None
            if copied is None:
                return
            steps, saved = copied["progress"]["steps"], self._checkpoints.newest_first()
            if not saved or int(saved[0].stem.removeprefix("step_")) < steps:
                self._checkpoints.save_latest(copied, steps)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._busy_since = time.monotonic()
        try:
            yield
        finally:
            self._busy_since = math.inf

    def read(self, contents: Checkpoint) -> Checkpoint:
        """`contents` on the host, for a save by the learner. The thread then cannot write the same file beside it."""
        copied = _on_host(contents)
        with self._lock:
            self._busy_since = math.inf
        return copied

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _save_when_stuck(self) -> None:
        while not self._closed.wait(_STUCK_SEC / 10):
            with self._lock, suppress(OSError, RunError):  # the learner's own saves report a full disk or a NaN
                if time.monotonic() - self._busy_since >= _STUCK_SEC:
                    self.save()


def _on_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_host(item) for key, item in value.items()}
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
