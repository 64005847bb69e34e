"""The data source of the algorithms that train on whole, recent trajectories."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from asyncrl.config.settings import Config
from asyncrl.learners.data.batch import Batch, Batcher
from asyncrl.learners.learner import Learner
from asyncrl.learners.recipe import DataSource, Trajectories


class CircularBuffer(DataSource):
    """IMPACT's buffer (Luo et al. 2020): batches that are served in turn, each replaced after `num_epochs` uses.

    The first batch is used once, the second twice and so on, so that the earliest data is not overfitted.
    """

    def __init__(self, config: Config, device: torch.device) -> None:
        self._batcher = Batcher(config.batch_size // config.rollout, device)
        self._max_uses, self._admitted = config.num_epochs, 0
        self.updates_per_epoch = config.circular_buffer_size
        self._entries: deque[tuple[Batch, int] | None] = deque([None] * config.circular_buffer_size)

    def ready(self) -> bool:
        return self._entries[0] is not None or bool(self._batcher.full)

    def free_capacity(self) -> int:
        return self._batcher.free_capacity

    def add(self, trajectory: Trajectories) -> None:
        self._batcher.add(trajectory)

    def next(self, learner: Learner) -> Batch:
        entry = self._entries.popleft()
        if entry is None:
            self._admitted += 1
            entry = self._batcher.full.popleft(), min(self._admitted, self._max_uses)
        batch, allowed_uses = entry
        batch.uses += 1
        self._entries.append(entry if batch.uses < allowed_uses else None)
        return batch

    def set_hyperparameters(self, config: Config) -> None:
        self._batcher.resize(config.batch_size // config.rollout)

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._admitted}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._admitted = state["batches"]
