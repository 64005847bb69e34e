"""The replay buffer: tracks its items, and samples them by priority (Schaul et al. 2016)."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from asyncrl.core.trajectory import ENV, STATE
from asyncrl.ops.n_step import n_step
from asyncrl.replay.layout import Layout
from asyncrl.replay.sample_counts import Usage
from asyncrl.replay.store import Store
from asyncrl.replay.sum_tree import SumTree

Arrays = dict[str, np.ndarray]
PriorityFunction = Callable[[Arrays], np.ndarray]
"""Computes the initial priorities of new items from their steps, which include the actor's `q` and `next_value`."""

_MIN_PRIORITY = 1e-6  # a sampling mass of 0 would mean that there is no item


class Items(NamedTuple):
    envs: np.ndarray
    numbers: np.ndarray
    """Item `n` of an env starts at its timestep `n * stride`."""


class Sample(NamedTuple):
    items: Items
    timesteps: Arrays
    """The network's inputs: [window, B], or for a transition [2, B] with the timestep that it bootstraps from."""
    steps: Arrays
    """[length, B] of `action`, `valid`, the n-step `reward` and `discount`, and `next`, the timestep to bootstrap
    from, counted from the first trained one. Also [B] of `weight`, `env` and any stored state."""


class Replay:
    """A prioritised replay buffer, which is uniform with an `alpha` of 0. It is not thread-safe."""

    def __init__(
        self, layout: Layout, gamma: float, alpha: float, seed: int, priority_function: PriorityFunction | None = None
    ) -> None:
        self.layout, self.alpha, self._gamma, self._priority_function = layout, alpha, gamma, priority_function
        self.store = Store(layout)
        self._per_env = layout.ring // layout.stride
        self.tree, self.usage = SumTree(layout.envs * self._per_env), Usage(layout.envs * self._per_env)
        self._oldest, self._next = np.zeros((2, layout.envs), np.int64)
        self._random = np.random.default_rng(seed)
        self.steps = 0
        """The total number of steps ever added."""
        self.max_priority = 1.0

    def add(self, trajectory: Mapping[str, np.ndarray]) -> None:
        envs = trajectory[ENV][0].astype(np.int64)
        self.store.add(envs, trajectory)
        self.steps += int(np.count_nonzero(trajectory["valid"][:-1]))
        self.refresh_items(envs)

    def refresh_items(self, envs: np.ndarray) -> None:
        """For these envs, evict the items that are partly overwritten, and insert those that are now complete."""
        layout, begin, inserted = self.layout, self.store.begin[envs], self._next[envs]
        oldest = -(-(begin + layout.history * (begin > 0)) // layout.stride)
        complete = np.maximum((self.store.end[envs] - layout.window) // layout.stride + 1, oldest)
        evicted = self.leaves(_between(envs, self._oldest[envs], np.minimum(oldest, inserted)))
        if len(evicted):
            self.usage.evict(evicted[self.tree.leaves[evicted] > 0])
            self.tree.set(evicted, 0)
        self._oldest[envs], self._next[envs] = oldest, complete
        new = _between(envs, np.maximum(inserted, oldest), complete)
        if len(new.envs):
            steps, leaves = self._steps(new, with_actor_values=self._priority_function is not None), self.leaves(new)
            prioritize = self._priority_function
            masses = self._sampling_masses(prioritize(steps)) if prioritize else self.max_priority**self.alpha
            self.tree.set(leaves, masses * steps["valid"].any(axis=0))
            self.usage.insert(leaves, self.steps)

    def sample(self, count: int, beta: float) -> Sample:
        """Stratified sampling: one draw from each of `count` equal ranges of the total priority. Needs an item."""
        layout = self.layout
        leaves = self.tree.find((np.arange(count) + self._random.random(count)) / count)
        self.usage.sample(leaves, self.steps)
        envs, positions = np.divmod(leaves, self._per_env)
        items = Items(envs, self._oldest[envs] + (positions - self._oldest[envs]) % self._per_env)
        starts, steps, masses = items.numbers * layout.stride, self._steps(items), self.tree.leaves[leaves]
        steps |= {"weight": ((masses / masses.min()) ** -beta).astype(np.float32), ENV: envs}
        if layout.state_size:
            steps[STATE] = self.store.state_before(envs, starts)
        if layout.transitions:
            timesteps = np.stack((starts, starts + steps["next"][0]))
            steps["next"] = np.ones_like(steps["next"])
        else:
            timesteps = starts + np.arange(layout.window)[:, None]
        return Sample(items, self.store.read(layout.inputs, envs, timesteps), steps)

    def update_priorities(self, items: Items, priorities: np.ndarray) -> None:
        """Set new priorities, skipping any that are not finite and items that were evicted after being sampled."""
        kept = self.holds(items) & np.isfinite(priorities)
        self.tree.set(self.leaves(items)[kept], self._sampling_masses(priorities[kept]))

    def holds(self, items: Items) -> np.ndarray:
        return (items.numbers >= self._oldest[items.envs]) & (items.numbers < self._next[items.envs])

    def held(self) -> Items:
        return _between(np.arange(self.layout.envs), self._oldest, self._next)

    def leaves(self, items: Items) -> np.ndarray:
        return items.envs * self._per_env + items.numbers % self._per_env

    def metrics(self) -> dict[str, float | None]:
        size = min(int((self.store.end - self.store.begin).sum()), self.steps)
        return {"replay_size": size, **self.usage.metrics(held=self.tree.leaves[: len(self.usage.uses)] > 0)}

    def _sampling_masses(self, priorities: np.ndarray) -> np.ndarray:
        priorities = np.where(np.isfinite(priorities), priorities, self.max_priority).astype(np.float64)
        self.max_priority = float(priorities.max(initial=self.max_priority))
        return priorities.clip(min=_MIN_PRIORITY) ** self.alpha

    def _steps(self, items: Items, with_actor_values: bool = False) -> Arrays:
        layout, envs = self.layout, items.envs
        timesteps = items.numbers * layout.stride + np.arange(layout.burn_in, layout.window)[:, None]
        x = self.store.read(("reward", "valid", "terminated", "first"), envs, timesteps)
        # A new worker starts new episodes. The timestep before them has no successor, so it is treated as final.
        valid = x["valid"][:-1] & (x["terminated"][:-1] | ~x["first"][1:])
        reward, discount, bootstrap_offset = n_step(
            x["reward"][:-1], x["terminated"][:-1], valid, layout.length, layout.n_step, self._gamma
        )
        steps = self.store.read(("q",) if with_actor_values else ("action",), envs, timesteps[: layout.length])
        if with_actor_values:
            steps["next_value"] = self.store.read(("value",), envs, timesteps[0] + bootstrap_offset)["value"]
        return steps | {
            "valid": valid[: layout.length],
            "reward": reward,
            "discount": discount,
            "next": bootstrap_offset,
        }


def _between(envs: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Items:
    """Each env's items from its start up to its stop."""
    counts = (stops - starts).clip(min=0)
    return Items(envs.repeat(counts), np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts))
