"""Batches from the replay, each prepared while the one before it trains."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from asyncrl.replay.replay import Arrays, Items, Replay
from asyncrl.system.transfers import Uploader


class Fed(NamedTuple):
    items: Items
    rows: dict[str, Tensor]
    steps: dict[str, Tensor]
    valid_steps: int


class Prefetcher:
    """The replay sees the same calls in the same order with the thread as without it, so a seed repeats."""

    def __init__(self, replay: Replay, count: int, device: torch.device, threaded: bool) -> None:
        self._replay, self._count, self._device = replay, count, device
        self._upload = Uploader(device)
        self._pool = ThreadPoolExecutor(1, "asyncrl replay") if threaded else None
        self._ahead: Future[Fed] | Fed | None = None
        self._feedback: tuple[Items, Tensor] | None = None

    @property
    def replay(self) -> Replay:
        """The replay, which the thread will not touch before the next call of `next`."""
        if isinstance(self._ahead, Future):
            self._ahead = self._ahead.result()
        return self._replay

    def next(self, beta: float) -> Fed:
        fed = self._ahead.result() if isinstance(self._ahead, Future) else self._ahead or self._prepare(beta, None)
        job, self._feedback = (beta, self._feedback), None
        self._ahead = self._pool.submit(self._prepare, *job) if self._pool else self._prepare(*job)
        return fed._replace(rows=self._upload(fed.rows), steps=self._upload(fed.steps))

    def give_back(self, items: Items, priorities: Tensor) -> None:
        """They are read along with the next batch, so it is the thread that waits for the device."""
        self._feedback = items, priorities

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()

    def _prepare(self, beta: float, feedback: tuple[Items, Tensor] | None) -> Fed:
        if feedback:
            self._replay.reprioritize(feedback[0], feedback[1].cpu().numpy())
        sample = self._replay.sample(self._count, beta)
        return Fed(
            sample.items, self._tensors(sample.rows), self._tensors(sample.steps), int(sample.steps["valid"].sum())
        )

    def _tensors(self, arrays: Arrays) -> dict[str, Tensor]:
        tensors = {name: torch.from_numpy(x) for name, x in arrays.items()}
        return {name: x.pin_memory() for name, x in tensors.items()} if self._device.type == "cuda" else tensors
