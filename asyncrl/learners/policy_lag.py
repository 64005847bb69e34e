"""The policy lag of algorithms whose batches do not record it."""

from typing import Any

from asyncrl.learners.recipe import Stateful, Trajectories


class PolicyLag(Stateful):
    """Measures it on each new trajectory."""

    def __init__(self) -> None:
        self._mean: float | None = None

    def observe(self, trajectory: Trajectories, updates: int) -> None:
        if (valid := trajectory["valid"][:-1]).any():
            self._mean = updates - float(trajectory["policy_version"][:-1][valid].mean())

    def counters(self, updates: int) -> dict[str, Any]:
        return {"policy_lag_mean": self._mean}
