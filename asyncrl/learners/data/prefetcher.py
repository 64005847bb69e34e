"""Batches from the replay, each prepared while the one before it trains."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from asyncrl.replay.replay import Arrays, Items, Replay
from asyncrl.system.transfers import CudaEvent, Uploader, download


class PrefetchedSample(NamedTuple):
    items: Items
    timesteps: dict[str, Tensor]
    steps: dict[str, Tensor]
    valid_steps: int


class _Priorities(NamedTuple):
    items: Items
    values: Tensor
    copied: CudaEvent


class Prefetcher:
    """The replay sees the same calls in the same order with the thread as without it, so a seed repeats."""

    def __init__(self, replay: Replay, count: int, device: torch.device, threaded: bool) -> None:
        self._replay, self._count, self._device = replay, count, device
        self._upload = Uploader(device)
        self._pool = ThreadPoolExecutor(1, "asyncrl replay") if threaded else None
        self._ahead: Future[PrefetchedSample] | PrefetchedSample | None = None
        self._priorities: _Priorities | None = None

    @property
    def replay(self) -> Replay:
        """The replay, which the thread will not touch before the next call of `next`."""
        if isinstance(self._ahead, Future):
            self._ahead = self._ahead.result()
        return self._replay

    def next(self, beta: float) -> PrefetchedSample:
        sample = self._ahead.result() if isinstance(self._ahead, Future) else self._ahead or self._prepare(beta, None)
        job, self._priorities = (beta, self._priorities), None
        self._ahead = self._pool.submit(self._prepare, *job) if self._pool else self._prepare(*job)
        return sample._replace(timesteps=self._upload(sample.timesteps), steps=self._upload(sample.steps))

    def queue_priorities(self, items: Items, priorities: Tensor) -> None:
        """They take effect with the next batch, so that only the thread waits for their copy from the device."""
        self._priorities = _Priorities(items, download(priorities), CudaEvent(self._device))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()

    def _prepare(self, beta: float, priorities: _Priorities | None) -> PrefetchedSample:
        if priorities:
            priorities.copied.wait()
            self._replay.update_priorities(priorities.items, priorities.values.numpy())
        sample = self._replay.sample(self._count, beta)
        return PrefetchedSample(
            sample.items, self._tensors(sample.timesteps), self._tensors(sample.steps), int(sample.steps["valid"].sum())
        )

    def _tensors(self, arrays: Arrays) -> dict[str, Tensor]:
        tensors = {name: torch.from_numpy(x) for name, x in arrays.items()}
        return {name: x.pin_memory() for name, x in tensors.items()} if self._device.type == "cuda" else tensors
