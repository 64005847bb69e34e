"""Reward statistics that do not wait for an episode to end."""

from collections.abc import Mapping
from typing import Any

import numpy as np


class RewardStats:
    """Covers the trajectories that one learner has received from its `agents`, since the run started or resumed."""

    def __init__(self, agents: int) -> None:
        self._agents = agents
        self._total, self._steps, self._seen = 0.0, 0, False
        self._unread_total, self._unread_steps = 0.0, 0
        self._mean: float | None = None

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        rewards = trajectory["reward"][:-1][trajectory["valid"][:-1]]
        self._unread_total += float(rewards.sum(dtype=np.float64))
        self._unread_steps += len(rewards)
        self._seen = self._seen or bool(rewards.any())

    def read(self, has_score: bool) -> dict[str, Any]:
        """`reward_mean` is over the steps since the last read. The running return ends when there is a score."""
        if self._unread_steps:
            self._mean = self._unread_total / self._unread_steps
            self._total, self._steps = self._total + self._unread_total, self._steps + self._unread_steps
            self._unread_total, self._unread_steps = 0.0, 0
        running = self._total / self._agents if self._steps and not has_score else None
        return {"reward_mean": self._mean, "running_return_mean": running, "reward_seen": self._seen}
