"""The data source of PPO and PQN: one rollout from every env, then epochs of shuffled minibatches."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asyncrl.config.settings import Config
from asyncrl.core.seeds import derive_seed
from asyncrl.learners.data.batch import Batch, Batcher
from asyncrl.learners.learner import Learner
from asyncrl.learners.recipe import DataSource, Trajectories, Update
from asyncrl.system.transfers import upload


class Epochs(DataSource):
    """A minibatch is single steps for a feed-forward network, and whole trajectories for a recurrent one.

    `prepare` gets the whole rollout before its first epoch, and returns fields to add to it, such as the returns.
    """

    def __init__(
        self, config: Config, device: torch.device, prepare: Callable[[Update[Any, Any]], dict[str, Tensor]]
    ) -> None:
        self._config, self._prepare = config, prepare
        self._batcher = Batcher(config.num_envs, device)
        self._steps: dict[str, Tensor] = {}
        self._minibatches: deque[Tensor] = deque()

    def ready(self) -> bool:
        return bool(self._minibatches or self._batcher.full)

    def free_capacity(self) -> int:
        return self._batcher.free_capacity

    def add(self, trajectory: Trajectories) -> None:
        self._batcher.add(trajectory)

    def next(self, learner: Learner) -> Batch:
        if not self._minibatches:
            self._begin(learner.new_update(self._batcher.full.popleft()), learner.updates)
        indices = self._minibatches.popleft()
        steps = {name: _select(x, indices) for name, x in self._steps.items()}
        if not self._minibatches:
            self._steps = {}
        return Batch(steps, steps, self._state.index_select(0, indices), length=len(steps["valid"]))

    def _begin(self, rollout: Update[Any, Any], updates: int) -> None:
        c = self._config
        with torch.no_grad():
            self._steps, self._state = rollout.batch.steps | self._prepare(rollout), rollout.batch.state
        if not c.use_rnn:
            self._steps = {name: x.flatten(0, 1)[None] for name, x in self._steps.items()}
            self._state = self._state.repeat(c.rollout, 1)
        size, device = len(self._state), self._state.device
        count = min(math.ceil(c.num_envs * c.rollout / c.batch_size), size)
        self.updates_per_epoch = count
        generator = torch.Generator().manual_seed(derive_seed(c.seed, "minibatches", updates))
        orders = torch.stack([torch.randperm(size, generator=generator) for _ in range(c.num_epochs)])
        for order in upload(orders, device):
            self._minibatches += order.tensor_split(count)


def _select(x: Tensor, indices: Tensor) -> Tensor:
    """x[:, indices]. torch is several times faster along the first axis, and without axes of size 1."""
    if len(x) > 1:
        return x.index_select(1, indices)
    rows = x.reshape(x.shape[1], -1).squeeze(1)
    return rows.index_select(0, indices).view(1, len(indices), *x.shape[2:])
