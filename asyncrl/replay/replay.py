"""The replay: which items there are, and batches of them by priority (Schaul et al. 2016)."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from asyncrl.core.trajectory import ENV, STATE
from asyncrl.ops.n_step import n_step
from asyncrl.replay.layout import Layout
from asyncrl.replay.store import Store
from asyncrl.replay.sum_tree import SumTree
from asyncrl.replay.usage import Usage

Arrays = dict[str, np.ndarray]
PriorityFunction = Callable[[Arrays], np.ndarray]
"""Gives first priorities for the steps of new items, which also have the actor's `q` and `next_value`."""

_LEAST_PRIORITY = 1e-6  # a weight of 0 would mean that there is no item


class Items(NamedTuple):
    envs: np.ndarray
    numbers: np.ndarray
    """Item `n` of an env starts at its row `n * stride`."""


class Sample(NamedTuple):
    items: Items
    rows: Arrays
    """The network's inputs: [window, B], or for a transition [2, B] with the row that it bootstraps from."""
    steps: Arrays
    """[length, B] of `action`, `valid`, the n-step `reward` and `discount`, and `next`, the row to bootstrap from,
    counted from the first trained one. Also [B] of `weight`, `env` and any stored state."""


class Replay:
    """With an `alpha` of 0 it is uniform. Only one thread may use it at a time."""

    def __init__(
        self, layout: Layout, gamma: float, alpha: float, seed: int, judge: PriorityFunction | None = None
    ) -> None:
        self.layout, self.alpha, self._gamma, self._judge = layout, alpha, gamma, judge
        self.store = Store(layout)
        self._per_env = layout.ring // layout.stride
        self.tree, self.usage = SumTree(layout.envs * self._per_env), Usage(layout.envs * self._per_env)
        self._oldest, self._next = np.zeros((2, layout.envs), np.int64)
        self._random = np.random.default_rng(seed)
        self.steps = 0
        """How many have ever been added."""
        self.top_priority = 1.0

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        envs = trajectory[ENV][0].astype(np.int64)
        self.store.add(envs, trajectory)
        self.steps += int(np.count_nonzero(trajectory["valid"][:-1]))
        self.catch_up(envs)

    def catch_up(self, envs: np.ndarray) -> None:
        """Drop the items of these envs that have lost a row, and admit those that have become whole."""
        layout, begin, admitted = self.layout, self.store.begin[envs], self._next[envs]
        oldest = -(-(begin + layout.history * (begin > 0)) // layout.stride)
        whole = np.maximum((self.store.end[envs] - layout.window) // layout.stride + 1, oldest)
        dropped = self.leaves(_between(envs, self._oldest[envs], np.minimum(oldest, admitted)))
        if len(dropped):
            self.usage.drop(dropped[self.tree.leaves[dropped] > 0])
            self.tree.set(dropped, 0)
        self._oldest[envs], self._next[envs] = oldest, whole
        new = _between(envs, np.maximum(admitted, oldest), whole)
        if len(new.envs):
            steps, leaves = self._steps(new, judged=self._judge is not None), self.leaves(new)
            weights = self._weights(self._judge(steps)) if self._judge else self.top_priority**self.alpha
            self.tree.set(leaves, weights * steps["valid"].any(axis=0))
            self.usage.admit(leaves, self.steps)

    def sample(self, count: int, beta: float) -> Sample:
        """One draw from each of `count` equal parts of the total priority. There must be at least one item."""
        layout = self.layout
        leaves = self.tree.find((np.arange(count) + self._random.random(count)) / count)
        self.usage.sample(leaves, self.steps)
        envs, places = np.divmod(leaves, self._per_env)
        items = Items(envs, self._oldest[envs] + (places - self._oldest[envs]) % self._per_env)
        starts, steps, weights = items.numbers * layout.stride, self._steps(items), self.tree.leaves[leaves]
        steps |= {"weight": ((weights / weights.min()) ** -beta).astype(np.float32), ENV: envs}
        if layout.state_size:
            steps[STATE] = self.store.state_before(envs, starts)
        if layout.transitions:
            rows = np.stack((starts, starts + steps["next"][0]))
            steps["next"] = np.ones_like(steps["next"])
        else:
            rows = starts + np.arange(layout.window)[:, None]
        return Sample(items, self.store.read(layout.inputs, envs, rows), steps)

    def reprioritize(self, items: Items, priorities: np.ndarray) -> None:
        """Items that were dropped since they were sampled are passed over, and so is a priority that is not finite."""
        kept = self.holds(items) & np.isfinite(priorities)
        self.tree.set(self.leaves(items)[kept], self._weights(priorities[kept]))

    def holds(self, items: Items) -> np.ndarray:
        return (items.numbers >= self._oldest[items.envs]) & (items.numbers < self._next[items.envs])

    def held(self) -> Items:
        return _between(np.arange(self.layout.envs), self._oldest, self._next)

    def leaves(self, items: Items) -> np.ndarray:
        return items.envs * self._per_env + items.numbers % self._per_env

    def metrics(self) -> dict[str, float | None]:
        size = min(int((self.store.end - self.store.begin).sum()), self.steps)
        return {"replay_size": size, **self.usage.metrics(held=self.tree.leaves[: len(self.usage.uses)] > 0)}

    def _weights(self, priorities: np.ndarray) -> np.ndarray:
        priorities = np.where(np.isfinite(priorities), priorities, self.top_priority).astype(np.float64)
        self.top_priority = float(priorities.max(initial=self.top_priority))
        return priorities.clip(min=_LEAST_PRIORITY) ** self.alpha

    def _steps(self, items: Items, judged: bool = False) -> Arrays:
        layout, envs = self.layout, items.envs
        rows = items.numbers * layout.stride + np.arange(layout.burn_in, layout.window)[:, None]
        x = self.store.read(("reward", "valid", "terminated", "first"), envs, rows)
        # A new worker starts new episodes. The row before them then has no successor, and serves as a final one.
        valid = x["valid"][:-1] & (x["terminated"][:-1] | ~x["first"][1:])
        reward, discount, after = n_step(
            x["reward"][:-1], x["terminated"][:-1], valid, layout.length, layout.n_step, self._gamma
        )
        steps = self.store.read(("q",) if judged else ("action",), envs, rows[: layout.length])
        if judged:
            steps["next_value"] = self.store.read(("value",), envs, rows[0] + after)["value"]
        return steps | {"valid": valid[: layout.length], "reward": reward, "discount": discount, "next": after}


def _between(envs: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Items:
    """Each env's items from its start up to its stop."""
    counts = (stops - starts).clip(min=0)
    return Items(envs.repeat(counts), np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts))
